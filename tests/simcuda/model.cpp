#include "model.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>

namespace sim {

Machine& machine() {
  static Machine* instance = [] {
    pthread_atfork([] { machine().mutex.lock(); }, [] { machine().mutex.unlock(); },
                   [] {
                     machine().forked = machine().started;
                     machine().mutex.unlock();
                   });
    return new Machine;
  }();
  return *instance;
}

ThreadState& thread_state() {
  // Never destroyed: CUDA is still called from other thread-local and static destructors.
  thread_local auto* state = new ThreadState;
  return *state;
}

Function& function_named(const std::string& name) {
  std::lock_guard lock(machine().mutex);
  return machine().functions[name];
}

int current_device() { return std::max(thread_state().device, 0); }

Stream& stream_of(cudaStream_t handle) {
  if (reinterpret_cast<uintptr_t>(handle) <= 2) return machine().default_stream[current_device()];
  return *reinterpret_cast<Stream*>(handle);
}

cudaError_t fail(cudaError_t error) { return thread_state().last_error = error; }

namespace {

cudaError_t check_captures() {
  const auto mode = thread_state().mode;
  if (mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  cudaError_t error = cudaSuccess;
  for (auto& [id, capture] : machine().captures) {
    const bool own = capture->thread == std::this_thread::get_id();
    const bool both_global =
        mode == cudaStreamCaptureModeGlobal && capture->mode == cudaStreamCaptureModeGlobal;
    if ((own && capture->mode != cudaStreamCaptureModeRelaxed) || both_global) {
      capture->invalidated = true;
      error = fail(cudaErrorStreamCaptureUnsupported);
    }
  }
  return error;
}

}  // namespace

Call::Call(Function& function, Needs needs, const void* caller) : lock_(machine().mutex) {
  Machine& m = machine();
  ++function.calls;
  m.started = true;
  if (m.forked) {
    error = fail(cudaErrorInitializationError);
  } else if (m.sticky != cudaSuccess && needs != kNothing) {
    error = fail(m.sticky);
  } else if (function.fail_count > 0 && is_watched(caller) && function.fail_after-- <= 0) {
    --function.fail_count;
    error = fail(function.fail_with);
  } else if (needs != kNothing) {
    m.context[thread_state().device = current_device()] = true;
    if (needs == kUnsafe) error = check_captures();
  }
}

cudaError_t Call::enqueue(Stream& stream, Work work) {
  Machine& m = machine();
  if (stream.capture != nullptr) {
    if (stream.capture->invalidated) return fail(cudaErrorStreamCaptureInvalidated);
    stream.capture->work.push_back(std::move(work));
    return cudaSuccess;
  }
  Ns time = now();
  while (!stream.queued.empty()) {
    if (stream.queued.front() <= time) {
      stream.queued.pop_front();
    } else if (static_cast<double>(stream.queued.size()) >= m.queue_limit) {
      ++m.queue_stalls;
      sleep(stream.queued.front());
      time = now();
    } else {
      break;
    }
  }
  stream.tail = std::max(stream.tail, time) + work.duration;
  if (stream.tail > time) stream.queued.push_back(stream.tail);
  if (work.is_kernel) m.busy += work.duration;
  if (work.move_bytes) schedule_move(stream.tail, std::move(work.move_bytes));
  return cudaSuccess;
}

void Call::sleep(Ns until) {
  constexpr Ns kSpin = 200'000;  // the driver spins; a sleep alone would overshoot
  lock_.unlock();
  for (Ns left = until - now(); left > 0; left = until - now()) {
    if (left > kSpin) std::this_thread::sleep_for(std::chrono::nanoseconds(left - kSpin));
  }
  lock_.lock();
}

void Call::block(Ns until) {
  const Ns start = now();
  ++machine().blocking;
  ++thread_state().blocking;
  sleep(until);
  observe(until);
  thread_state().blocked += now() - start;
}

void Call::observe(Ns until) {
  if (!moves_due(until)) return;
  lock_.unlock();
  run_moves(until);
  lock_.lock();
}

}  // namespace sim
