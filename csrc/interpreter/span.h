// What gpu_timer returns. Functions that take a handle expect one of `span_type`.
#pragma once

#include "interpreter/registry.h"

namespace torchpace::interpreter {

struct SpanState {
  std::shared_ptr<metrics::Registry> registry;
  py::object name;
  std::string_view text;  // of `name`
  py::object stream;      // keeps a given stream alive
  metrics::Span span;
  enum class Phase : uint8_t { kNew, kOpen, kClosed } phase = Phase::kNew;
  py::object annotation;  // the profiler's, while it runs
  py::object reentries;   // by task, the spans that were made by entering this one while open
};

struct SpanObject {
  PyObject base;
  SpanState state;
};

inline PyTypeObject* span_type = nullptr;
// While torch.profiler runs, each span is an annotation there too.
inline bool is_profiling = false;

namespace span {

py::object make(Registry& registry, Arguments arguments);
// In the default registry. See Note [Sampled spans].
py::object make_sampled(py::handle name);
py::object fresh_copy(py::handle self);
py::object origin(py::handle self);
py::object enter(py::handle self);
// As if the thread and task that have `outer` open did so.
py::object enter_inside(py::handle self, py::handle outer);
py::object extend(py::handle self);
py::object exit(py::handle self, Arguments error);
py::object discard(py::handle self);
py::object ready(py::handle self);
py::object host_ms(py::handle self);
py::object device_ms(py::handle self);
void destroy(PyObject* self);

// Whether this task's innermost timer in the default registry has that name of its own.
py::object is_inside(py::handle name);
py::object innermost_name(py::handle module);

}  // namespace span
}  // namespace torchpace::interpreter
