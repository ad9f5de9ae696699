#include "device/readback.h"

#include <atomic>
#include <list>
#include <mutex>

namespace torchpace::device {
namespace {

struct Orphan {
  PinnedBlock slot;
  Event copied;
};

// Slots whose reader went away first, such as a meter that was dropped with values in flight.
struct Orphans {
  std::mutex mutex;
  std::list<Orphan> waiting;
  std::atomic<bool> any = false;
};

Orphans& orphans() {
  static auto* instance = new Orphans;
  return *instance;
}

// Checks more orphans than one readback can add, so that the list stays short.
void reclaim_orphans() {
  Orphans& all = orphans();
  const std::scoped_lock lock(all.mutex);
  for (int checked = 0; checked < 2 && !all.waiting.empty(); ++checked) {
    const QueryScope scope(all.waiting.front().copied.device());
    if (all.waiting.front().copied.ready()) {
      all.waiting.pop_front();
    } else {
      all.waiting.splice(all.waiting.end(), all.waiting, all.waiting.begin());
    }
  }
  all.any = !all.waiting.empty();
}

}  // namespace

Readback::Readback(const void* source, size_t bytes, Stream stream)
    : stream_(stream), slot_(stream.device, sizeof(double)) {
  if (orphans().any) reclaim_orphans();
  copy_async(slot_.data(), source, bytes, stream);
  try {
    copied_ = Event(stream, Timing::kOff);
  } catch (const Error&) {
    slot_.abandon();
    throw;
  }
}

Readback::~Readback() {
  if (!copied_ || !is_running()) return;
  const std::scoped_lock lock(orphans().mutex);
  orphans().waiting.push_back({std::move(slot_), std::move(copied_)});
  orphans().any = true;
}

const void* Readback::poll() {
  if (copied_ && !copied_.ready()) return nullptr;
  copied_ = Event();
  return slot_.data();
}

}  // namespace torchpace::device
