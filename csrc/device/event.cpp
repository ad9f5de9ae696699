#include "device/event.h"

#include <array>
#include <mutex>
#include <vector>

#include "device/runtime.h"

namespace torchpace::device {
namespace {

// Holds as many events as were ever in flight at once. They are never destroyed, so that
// clean-up is safe at exit and in a forked child.
struct Pool {
  std::mutex mutex;
  std::vector<void*> idle;
  size_t created = 0;
};

Pool& pool_of(int device, Timing timing) {
  static auto* pools = new std::array<std::array<Pool, 2>, kMaxDevices>;
  return (*pools)[device][static_cast<size_t>(timing)];
}

void* borrow(int device, Timing timing) {
  Pool& pool = pool_of(device, timing);
  const std::scoped_lock lock(pool.mutex);
  if (!pool.idle.empty()) {
    void* handle = pool.idle.back();
    pool.idle.pop_back();
    return handle;
  }
  // With room for every event, giving one back cannot throw.
  if (pool.idle.capacity() <= pool.created) pool.idle.reserve(2 * pool.created + 16);
  const QueryScope scope(device);
  cudaEvent_t handle = nullptr;
  check(
      cuda.event_create(&handle, timing == Timing::kOn ? cudaEventDefault : cudaEventDisableTiming),
      "cudaEventCreateWithFlags");
  ++pool.created;
  return handle;
}

cudaEvent_t typed(void* handle) { return static_cast<cudaEvent_t>(handle); }

}  // namespace

Event::Event(Stream stream, Timing timing) : Event() {
  device_ = stream.device;
  timing_ = timing;
  handle_ = borrow(device_, timing_);
  check(cuda.event_record(typed(handle_), handle_of(stream)), "cudaEventRecord");
}

bool Event::ready() const { return finished(cuda.event_query(typed(handle_)), "cudaEventQuery"); }

std::optional<double> Event::ms_since(const Event& start) const {
  float ms = 0;
  const cudaError_t result = cuda.event_elapsed(&ms, typed(start.handle_), typed(handle_));
  if (finished(result, "cudaEventElapsedTime")) return ms;
  // After a fault that call may say "not ready" for ever. Only a query is sure to report it.
  if (ready()) start.ready();
  return std::nullopt;
}

void Event::precede(Stream stream) const {
  check(cuda.stream_wait_event(handle_of(stream), typed(handle_), 0), "cudaStreamWaitEvent");
}

void Event::give_back() noexcept {
  if (!is_running()) return;  // in a forked child, the pool's lock may be held for good
  Pool& pool = pool_of(device_, timing_);
  const std::scoped_lock lock(pool.mutex);
  pool.idle.push_back(handle_);
}

}  // namespace torchpace::device
