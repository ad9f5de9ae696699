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

bool is_default(const Stream& stream) {
  return &stream == &machine().default_stream[stream.device];
}

// When the work that `stream` implicitly waits for ends.
Ns implicit_tail(const Stream& stream) {
  if (stream.blocking) return machine().default_stream[stream.device].tail;
  Ns tail = 0;
  for (const Stream* other : machine().blocking_streams) {
    if (is_default(stream) && other->device == stream.device) tail = std::max(tail, other->tail);
  }
  return tail;
}

// Takes the link's first gap, at or after `start`, that is long enough. Returns where it begins.
Ns book(std::map<Ns, Ns>& bookings, Ns start, Ns duration, Ns time) {
  bookings.erase(bookings.begin(), bookings.upper_bound(time));
  for (auto next = bookings.upper_bound(start);
       next != bookings.end() && next->second < start + duration; ++next) {
    start = next->first;
  }
  bookings.emplace(start + duration, start);
  return start;
}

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

Capture* implicit_capture(const Stream& stream) {
  for (const Stream* other : machine().blocking_streams) {
    if (is_default(stream) && other->device == stream.device && other->capture != nullptr) {
      return other->capture;
    }
  }
  return nullptr;
}

Call::Call(Function& function, Needs needs, const void* caller) : lock_(machine().mutex) {
  Machine& m = machine();
  ++function.calls;
  m.started = true;
  if (m.forked) {
    error = fail(cudaErrorInitializationError);
  } else if (m.sticky != cudaSuccess && needs != kNothing && (needs & kBlind) == 0) {
    error = fail(m.sticky);
  } else if (function.fail_count > 0 && is_watched(caller) && function.fail_after-- <= 0) {
    --function.fail_count;
    error = fail(function.fail_with);
  } else if (needs != kNothing) {
    m.context[thread_state().device = current_device()] = true;
    if ((needs & kUnsafe) != 0) error = check_captures();
  }
}

cudaError_t Call::enqueue(Stream& stream, Work work) {
  Machine& m = machine();
  if (stream.capture != nullptr) {
    if (stream.capture->invalidated) return fail(cudaErrorStreamCaptureInvalidated);
    stream.capture->work.push_back(std::move(work));
    return cudaSuccess;
  }
  if (Capture* capture = implicit_capture(stream)) {
    capture->invalidated = true;
    return fail(cudaErrorStreamCaptureImplicit);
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
  Ns start = std::max({stream.tail, time + static_cast<Ns>(m.latency_ns), implicit_tail(stream)});
  Ns& last_start = m.last_start[stream.device];
  if (m.one_queue != 0) last_start = start = std::max(start, last_start);
  if (work.link != Link::kNone) {
    start =
        book(m.bookings[stream.device][static_cast<size_t>(work.link)], start, work.duration, time);
  }
  stream.tail = start + work.duration;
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
