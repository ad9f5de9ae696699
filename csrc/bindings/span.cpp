// gpu_timer and the span that it returns, on the C API: pybind11 would cost six times as much.
#include <array>

#include "bindings/bindings.h"

namespace torchpace::bindings {
namespace {

struct SpanState {
  std::shared_ptr<metrics::Registry> registry;
  py::object name;
  std::string_view text;  // of `name`
  py::object stream;      // keeps a given stream alive
  metrics::Span span;
  enum class Phase : uint8_t { kNew, kOpen, kClosed } phase = Phase::kNew;
  py::object annotation;  // the profiler's, while it runs
  py::object reentries;   // a list of the spans that were made by entering this one while open
};
using Phase = SpanState::Phase;

struct SpanObject {
  PyObject base;
  SpanState state;
};

PyTypeObject* span_type = nullptr;
PyObject* profiler_globals = nullptr;
PyObject* profiler_flag = nullptr;

SpanState& state_of(py::handle self) { return reinterpret_cast<SpanObject*>(self.ptr())->state; }

py::object new_span(const std::shared_ptr<metrics::Registry>& registry, py::handle name) {
  const std::string_view text = name_of(name.ptr(), "gpu_timer");
  auto* self = PyObject_New(SpanObject, span_type);
  if (self == nullptr) throw py::error_already_set();
  auto* state = new (&self->state) SpanState;
  state->registry = registry;
  state->name = py::reinterpret_borrow<py::object>(name);
  state->text = text;
  return py::reinterpret_steal<py::object>(&self->base);
}

py::object fresh_copy(py::handle self) {
  const SpanState& original = state_of(self);
  py::object copy = new_span(original.registry, original.name);
  state_of(copy).stream = original.stream;
  state_of(copy).span.placement = original.span.placement;
  state_of(copy).span.pauses = original.span.pauses;
  return copy;
}

py::object enter(py::handle self) {
  SpanState& state = state_of(self);
  if (state.phase == Phase::kOpen) {
    py::object inner = enter(fresh_copy(self));
    if (!state.reentries) state.reentries = py::list();
    py::reinterpret_borrow<py::list>(state.reentries).append(inner);
    return inner;
  }
  state.span.task = current_task();
  state.registry->enter(state.span, state.text);
  state.phase = Phase::kOpen;
  if (is_profiling() && state.span.timer != nullptr) {
    state.annotation = hook("annotate")(state.span.timer->name());
  }
  tell_notes(*state.registry);
  return py::reinterpret_borrow<py::object>(self);
}

// Which use of a shared span ends: this task's latest, else whichever is open.
py::object take_ending(py::handle self) {
  const SpanState& state = state_of(self);
  const auto reentries = py::reinterpret_borrow<py::list>(state.reentries);
  const void* task = current_task();
  for (size_t i = reentries.size(); i-- > 0;) {
    if (state_of(reentries[i]).span.task == task) return reentries.attr("pop")(i);
  }
  if (state.phase != Phase::kOpen && !reentries.empty()) return reentries.attr("pop")();
  return py::reinterpret_borrow<py::object>(self);
}

void exit(SpanState& state) {
  if (state.phase != Phase::kOpen) return;
  state.registry->exit(state.span);
  state.phase = Phase::kClosed;
  if (state.annotation) hook("end_annotation")(std::exchange(state.annotation, {}));
  tell_notes(*state.registry);
}

PyObject* span_enter(PyObject* self, PyObject*) {
  return guarded([&] { return enter(self); });
}

PyObject* span_exit(PyObject* self, PyObject* const*, Py_ssize_t) {
  return guarded([&] {
    if (state_of(self).reentries) {
      exit(state_of(take_ending(self)));
    } else {
      exit(state_of(self));
    }
    return py::bool_(false);
  });
}

const SpanState& closed_state(PyObject* self, const char* attribute) {
  const SpanState& state = state_of(self);
  if (state.phase != Phase::kClosed) {
    throw std::runtime_error("span." + std::string(attribute) + ": \"" + std::string(state.text) +
                             "\" has not ended; read it after its `with` block");
  }
  return state;
}

bool is_done(metrics::Registry& registry, const std::shared_ptr<metrics::Outcome>& outcome) {
  if (outcome && !outcome->done) registry.collect();
  return !outcome || outcome->done;
}

PyObject* span_ready(PyObject* self, PyObject*) {
  return guarded([&] {
    const SpanState& state = state_of(self);
    return py::bool_(state.phase == Phase::kClosed && is_done(*state.registry, state.span.outcome));
  });
}

PyObject* span_host_ms(PyObject* self, void*) {
  return guarded([&] { return py::float_(closed_state(self, "host_ms").span.host_ms); });
}

PyObject* span_device_ms(PyObject* self, void*) {
  return guarded([&]() -> py::object {
    const SpanState& state = closed_state(self, "device_ms");
    const auto outcome = state.span.outcome;
    wait_until([&] { return is_done(*state.registry, outcome); });
    if (outcome && !outcome->error.empty()) {
      throw std::runtime_error("span.device_ms: " + outcome->error);
    }
    if (outcome && outcome->ms) return py::float_(*outcome->ms);
    return py::none();
  });
}

PyObject* span_copy(PyObject*, PyObject* span) {
  return guarded([&] {
    if (Py_TYPE(span) != span_type) throw py::type_error("fresh_span: expected a span");
    return fresh_copy(span);
  });
}

PyObject* span_discard(PyObject* self, PyObject*) {
  return guarded([&] {
    SpanState& state = state_of(self);
    state.registry->abandon(state.span);
    state.phase = Phase::kNew;
    if (state.annotation) hook("end_annotation")(std::exchange(state.annotation, {}));
    return py::none();
  });
}

PyObject* span_call(PyObject* self, PyObject* arguments, PyObject* keywords) {
  return guarded([&] {
    const py::object decorate =
        py::module_::import("functools").attr("partial")(hook("decorate"), py::handle(self));
    PyObject* result = PyObject_Call(decorate.ptr(), arguments, keywords);
    if (result == nullptr) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  });
}

void span_dealloc(PyObject* self) {
  SpanState& state = state_of(self);
  if (state.phase == Phase::kOpen) state.registry->abandon(state.span);
  state.~SpanState();
  PyObject_Free(self);
  Py_DECREF(span_type);
}

py::object make_timer(const RegistryHandle& registry, std::span<PyObject* const> arguments,
                      PyObject* keywords) {
  if (arguments.size() == 1 && keywords == nullptr) return new_span(registry.core, arguments[0]);
  static constexpr std::array kNames{"name", "device", "stream", "pause"};
  std::array<PyObject*, kNames.size()> values{};
  parse_arguments("gpu_timer", arguments, keywords, kNames, 1, values);
  std::ranges::replace(values, static_cast<PyObject*>(nullptr), Py_None);
  const auto [name, device, stream, pause] = values;
  py::object self = new_span(registry.core, name);
  SpanState& state = state_of(self);
  state.span.pauses = py::bool_(py::reinterpret_borrow<py::object>(pause));
  if (device != Py_None || stream != Py_None) {
    const py::tuple place = hook("placement")(py::handle(device), py::handle(stream));
    state.span.placement.device = place[0].cast<int>();
    if (!place[1].is_none()) state.span.placement.stream = PyLong_AsVoidPtr(place[1].ptr());
    state.stream = py::reinterpret_borrow<py::object>(stream);
  }
  return self;
}

PyObject* gpu_timer(PyObject*, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
  return guarded([&] {
    return make_timer(default_registry(), {arguments, static_cast<size_t>(count)}, keywords);
  });
}

PyObject* timer_in(PyObject*, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
  return guarded([&] {
    if (count == 0) throw py::type_error("timer_in: expected a registry");
    return make_timer(py::handle(arguments[0]).cast<RegistryHandle&>(),
                      {arguments + 1, static_cast<size_t>(count - 1)}, keywords);
  });
}

// Whether this task's innermost timer in the default registry has that name of its own.
PyObject* is_inside(PyObject*, PyObject* name) {
  return guarded([&] {
    const metrics::Timer* timer = default_registry().core->innermost(current_task());
    const std::string_view joined = timer != nullptr ? timer->name() : std::string_view();
    return py::bool_(joined.substr(joined.rfind('/') + 1) == name_of(name, "is_inside"));
  });
}

constexpr const char* kTimerDoc = R"(gpu_timer(name, *, device=None, stream=None, pause=False)
--

Times a block or a function on the host and on the GPU, without waiting for the GPU.

Nested names join with "/". `device` or `stream` says where to time; the default is the current
stream. With `pause=True` the time is left out of step times and rates.)";

}  // namespace

bool is_profiling() { return PyDict_GetItem(profiler_globals, profiler_flag) == Py_True; }

const void* current_task() {
  const PyThreadState* thread = PyThreadState_Get();
  if (thread->context == nullptr) Py_XDECREF(PyContext_CopyCurrent());  // creates it
  return thread->context;
}

void bind_span(py::module_& module) {
  static auto methods = std::to_array<PyMethodDef>({
      {"__enter__", span_enter, METH_NOARGS, nullptr},
      {"__exit__", as_method(span_exit), METH_FASTCALL, nullptr},
      {"ready", span_ready, METH_NOARGS, "Whether device_ms can be read without waiting."},
      {"_discard", span_discard, METH_NOARGS, "Ends the span without counting it."},
      {},
  });
  static auto attributes = std::to_array<PyGetSetDef>({
      {"host_ms", span_host_ms, nullptr, "Milliseconds on the host.", nullptr},
      {"device_ms", span_device_ms, nullptr,
       "Milliseconds on the GPU, or None where none was timed. Waits for this span.", nullptr},
      {},
  });
  static auto slots = std::to_array<PyType_Slot>({
      {Py_tp_methods, methods.data()},
      {Py_tp_getset, attributes.data()},
      {Py_tp_call, reinterpret_cast<void*>(span_call)},
      {Py_tp_dealloc, reinterpret_cast<void*>(span_dealloc)},
      {},
  });
  static PyType_Spec spec{"torchpace._native.Span", sizeof(SpanObject), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots.data()};
  static auto functions = std::to_array<PyMethodDef>({
      {"gpu_timer", as_method(gpu_timer), METH_FASTCALL | METH_KEYWORDS, kTimerDoc},
      {"timer_in", as_method(timer_in), METH_FASTCALL | METH_KEYWORDS, nullptr},
      {"is_inside", is_inside, METH_O, nullptr},
      {"fresh_span", span_copy, METH_O, nullptr},
      {},
  });
  span_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  if (span_type == nullptr || PyModule_AddFunctions(module.ptr(), functions.data()) != 0) {
    throw py::error_already_set();
  }
  module.attr("Span") = py::handle(reinterpret_cast<PyObject*>(span_type));
  profiler_globals =
      PyModule_GetDict(py::module_::import("torch.autograd.profiler").release().ptr());
  profiler_flag = PyUnicode_InternFromString("_is_profiler_enabled");
}

}  // namespace torchpace::bindings
