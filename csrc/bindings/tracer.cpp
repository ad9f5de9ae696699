// Watches one sampled step through Python's profiling hook: where its host time goes outside
// PyTorch, which calls stall, and what its copies cost on the device. It runs no Python code of
// its own, so it slows the step little and torch.compile never sees it.
#include <pybind11/stl.h>
#include <sys/resource.h>

#include <array>
#include <functional>

#include "bindings/bindings.h"

namespace torchpace::bindings {
namespace {

using metrics::Mark;

constexpr Ns kStall = 50'000;
constexpr Ns kLongRun = 500'000;
constexpr size_t kMostRecords = 1024;
constexpr size_t kMostMarks = 128;

Ns cpu_time() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

// How often this thread has gone to sleep, as opposed to being preempted.
int64_t sleeps() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nvcsw;
}

std::string_view text_of(PyObject* object) {
  const char* text = object != nullptr && PyUnicode_Check(object) ? PyUnicode_AsUTF8(object) : "";
  if (text == nullptr) PyErr_Clear();
  return text != nullptr ? text : "";
}

// By the name of a native call of torch's, or of a function in torch.distributed.
bool is_collective(std::string_view call) {
  constexpr std::array kParts{
      "run_backward", "barrier",   "alltoall",   "all_to_all",     "allreduce",
      "all_reduce",   "allgather", "all_gather", "reduce_scatter", "broadcast_coalesced"};
  return call == "broadcast" || std::ranges::any_of(kParts, [&](std::string_view part) {
           return call.find(part) != std::string_view::npos;
         });
}

const char* name_of_native(PyObject* callable) {
  return PyCFunction_Check(callable) ? reinterpret_cast<PyCFunctionObject*>(callable)->m_ml->ml_name
                                     : "";
}

class Tracer {
 public:
  struct Copy {
    Mark begin;
    Mark end;
    py::object place = py::none();  // (file, line), if the call was slow
  };

  Tracer(py::type tensor_type, double seconds, py::object on_sync)
      : on_sync(std::move(on_sync)),
        tensor_type_(std::move(tensor_type)),
        deadline_(now() + to_ns(seconds * 1e3)) {}

  // Calls of torch's, or runs of bytecode with no call in them, that took long: (begin, end, name).
  std::vector<std::tuple<double, double, std::string>> stalls;
  // Long stretches with no sign of torch: (begin, end, the milliseconds spent off the CPU).
  std::vector<std::tuple<double, double, double>> foreign;
  std::vector<std::tuple<double, double, py::object>> syncs;  // (begin, end, (file, line))
  std::vector<double> collectives;
  std::vector<Copy> copies;
  std::vector<Mark> marks;
  py::object on_sync;  // called after each explicit sync; returns (file, line)

  // False once the step has gone on for too long to be one.
  bool on_event(PyFrameObject* frame, int what, PyObject* argument) {
    const Ns time = now();
    const bool was_torch = !calls_.empty() && calls_.back().is_torch;
    if (time - last_ >= kStall) on_stall(time, was_torch);
    if (what == PyTrace_C_CALL) {
      on_call(argument, time);
    } else if (what == PyTrace_C_RETURN || what == PyTrace_C_EXCEPTION) {
      on_return(argument, time);
    } else {
      on_frame(frame, what == PyTrace_CALL, time);
    }
    if (time >= next_mark_ && marks.size() < kMostMarks) {
      record(marks.emplace_back(), marked_);
      next_mark_ = time + mark_interval_;
    }
    last_ = time;
    return time < deadline_;
  }

  // From now on, marks the stream of `start` at this interval.
  void mark_every(double ms, const Mark& start) {
    marked_ = {start.stream.device, start.stream.handle};
    mark_interval_ = to_ns(ms);
    next_mark_ = now() + mark_interval_;
  }

  // The name of the innermost call of torch's that is in progress; empty in an operator.
  std::string torch_call() const {
    const auto found = std::find_if(calls_.rbegin(), calls_.rend(), std::mem_fn(&Call::is_torch));
    return found != calls_.rend() ? found->name : "";
  }

  void end_run(Ns time) {
    if (time - run_start_ >= kLongRun && foreign.size() < kMostRecords) {
      foreign.emplace_back(to_ms(run_start_), to_ms(time), to_ms(run_waited_));
    }
    run_start_ = time;
    run_waited_ = 0;
  }

 private:
  struct Call {
    const char* name;
    bool is_torch;
    bool is_copy;
    Ns start;
  };

  void on_frame(PyFrameObject* frame, bool begins, Ns time) {
    PyCodeObject* code = PyFrame_GetCode(frame);
    const std::string_view file = text_of(code->co_filename);
    if (file.ends_with("dataloader.py")) {
      loader_depth_ = std::max(loader_depth_ + (begins ? 1 : -1), 0);
    } else if (begins && file.ends_with("distributed_c10d.py")) {
      // Not every version of Python reports the native call under it.
      note_if_collective(text_of(code->co_name), time);
    }
    Py_DECREF(code);
  }

  void note_if_collective(std::string_view name, Ns time) {
    if (is_collective(name) && collectives.size() < kMostRecords)
      collectives.push_back(to_ms(time));
  }

  void on_stall(Ns time, bool was_torch) {
    const Ns cpu = cpu_time();
    const int64_t slept = sleeps();
    const bool has_slept = std::exchange(sleeps_, slept) != slept;
    const Ns waited = has_slept ? std::min(time - last_, (time - cpu) - off_cpu_) : 0;
    off_cpu_ = time - cpu;
    const bool is_bytecode = calls_.empty();  // which may be operators on tensors
    if ((was_torch || is_bytecode) && stalls.size() < kMostRecords) {
      stalls.emplace_back(to_ms(last_), to_ms(time), was_torch ? calls_.back().name : "");
    }
    if (loader_depth_ == 0 && (was_torch || is_bytecode)) {
      end_run(last_);
      run_start_ = time;
    } else {
      run_waited_ += std::max<Ns>(waited, 0);
    }
  }

  void on_call(PyObject* callable, Ns time) {
    Call call{name_of_native(callable), false, false, time};
    if (PyCFunction_Check(callable)) {
      const auto* function = reinterpret_cast<PyCFunctionObject*>(callable);
      PyObject* self = function->m_self;
      const std::string_view name = call.name;
      const bool on_tensor =
          self != nullptr &&
          PyObject_TypeCheck(self, reinterpret_cast<PyTypeObject*>(tensor_type_.ptr())) != 0;
      const std::string_view module = text_of(function->m_module);
      call.is_torch =
          on_tensor || module == "torch" || module.starts_with("torch.") ||
          (self != nullptr && std::string_view(Py_TYPE(self)->tp_name).starts_with("torch."));
      if (call.is_torch) note_if_collective(name, time);
      call.is_copy = on_tensor && (name == "to" || name == "cuda") && begin_copy(self);
    }
    if (call.is_torch && loader_depth_ == 0) end_run(time);
    calls_.push_back(call);
  }

  void on_return(PyObject* callable, Ns time) {
    // It may have begun before we did. Early Python 3.12 also reports some returns with no call.
    if (calls_.empty() || std::string_view(calls_.back().name) != name_of_native(callable)) return;
    const Call call = calls_.back();
    calls_.pop_back();
    if (call.is_copy) record(copies.back().end);
    if (call.is_copy && time - call.start >= kStall) copies.back().place = hook("caller")();
    if (call.is_torch && loader_depth_ == 0) end_run(run_start_ = time);
    // An explicit sync is one however short it is, and sync debug mode does not report them all.
    if (call.is_torch && std::string_view(call.name).ends_with("synchronize") &&
        syncs.size() < kMostRecords) {
      syncs.emplace_back(to_ms(call.start), to_ms(time), on_sync());
    }
  }

  bool begin_copy(PyObject* tensor) {
    if (copies.size() >= kMostRecords || !py::type::handle_of(tensor).is(tensor_type_) ||
        !py::handle(tensor).attr("is_cpu").cast<bool>()) {
      return false;
    }
    record(copies.emplace_back().begin);
    return true;
  }

  static void record(Mark& mark, const metrics::Placement& placement = {}) {
    try {
      mark.record(placement);
    } catch (const device::Error&) {  // NOLINT(bugprone-empty-catch): the timers report it
    }
  }

  py::type tensor_type_;
  Ns deadline_;
  Ns last_ = now();
  Ns run_start_ = last_;
  Ns run_waited_ = 0;
  Ns off_cpu_ = last_ - cpu_time();
  int64_t sleeps_ = sleeps();
  int loader_depth_ = 0;
  std::vector<Call> calls_;
  metrics::Placement marked_;
  Ns mark_interval_ = 0;
  Ns next_mark_ = std::numeric_limits<Ns>::max();
};

// The hook's object, without a cast at each event. The hook keeps it alive.
thread_local Tracer* tracer = nullptr;

int on_event(PyObject*, PyFrameObject* frame, int what, PyObject* argument) {
  bool goes_on = false;
  try {
    goes_on = tracer->on_event(frame, what, argument);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a sample is not worth a run
  }
  if (!goes_on) PyEval_SetProfile(nullptr, nullptr);
  return 0;
}

bool is_hooked() { return PyThreadState_Get()->c_profilefunc == on_event; }

}  // namespace

void bind_tracer(py::module_& module) {
  py::class_<Tracer>(module, "Tracer")
      .def(py::init<py::type, double, py::object>())
      .def("start",
           [](const py::object& self) {
             if (PyThreadState_Get()->c_profilefunc != nullptr) return;  // someone else's
             tracer = &self.cast<Tracer&>();
             PyEval_SetProfile(on_event, self.ptr());
           })
      // For code that saves sys.getprofile() and puts it back: that ends the sample.
      .def("__call__", [](Tracer&, const py::args&) { PyEval_SetProfile(nullptr, nullptr); })
      .def("stop",
           [](Tracer& self) {
             const bool was_hooked = is_hooked() && tracer == &self;
             if (was_hooked) PyEval_SetProfile(nullptr, nullptr);
             self.on_sync = py::none();  // ends a cycle that the collector cannot see
             self.end_run(now());
             return was_hooked;
           })
      .def("mark_every", &Tracer::mark_every)
      .def("marks",
           [](const Tracer& self) {
             std::vector<MomentMs> moments(self.marks.size());
             std::ranges::transform(self.marks, moments.begin(), moment_of);
             return moments;
           })
      .def("torch_call", &Tracer::torch_call)
      .def_readonly("stalls", &Tracer::stalls)
      .def_readonly("foreign", &Tracer::foreign)
      .def_readonly("syncs", &Tracer::syncs)
      .def_readonly("collectives", &Tracer::collectives)
      .def("copies", [](const Tracer& self) {
        std::vector<std::tuple<MomentMs, MomentMs, py::object>> copies;
        for (const auto& [begin, end, place] : self.copies) {
          if (begin.event && end.event)
            copies.emplace_back(moment_of(begin), moment_of(end), place);
        }
        return copies;
      });
}

}  // namespace torchpace::bindings
