#include "prefetch/pipeline.h"

#include <pthread.h>

#include <map>

namespace torchpace::prefetch {
namespace {

using Stage = Transfer::Stage;
using namespace std::chrono_literals;

constexpr size_t kMilestoneBytes = 16 << 20;

}  // namespace

device::Stream side_stream(int device) {
  static auto* mutex = new std::mutex;
  static auto* streams = new std::map<int, device::Stream>;
  const std::scoped_lock lock(*mutex);
  if (!streams->contains(device)) streams->emplace(device, device::create_stream(device));
  return streams->at(device);
}

Pipeline::Pipeline(int device, size_t max_pinned_bytes)
    : stream_(side_stream(device)),
      stager_(stream_, max_pinned_bytes),
      thread_([this] { run(); }) {}

std::shared_ptr<Transfer> Pipeline::submit(std::vector<Copy> copies) {
  auto transfer = std::make_shared<Transfer>();
  transfer->copies = std::move(copies);
  {
    const std::scoped_lock lock(mutex_);
    if (closing_) throw std::runtime_error("the pipeline is closed");
    queue_.push_back(transfer);
  }
  work_.notify_one();
  return transfer;
}

bool Pipeline::wait(const Transfer& transfer, Stage stage, std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  return progress_.wait_for(lock, timeout, [&] { return transfer.stage >= stage; });
}

void Pipeline::hand_over(const Transfer& transfer, size_t bytes, device::Stream consumer) {
  if (!transfer.error.empty()) throw device::Error(transfer.error);
  const device::DeviceScope scope(stream_.device);
  transfer.copied.precede(consumer);
  const std::scoped_lock lock(mutex_);
  unmarked_bytes_ += bytes;
  if (unmarked_bytes_ >= kMilestoneBytes) {
    milestones_.push_back({device::Event(consumer, device::Timing::kOff), unmarked_bytes_});
    marked_bytes_ += std::exchange(unmarked_bytes_, 0);
  }
}

size_t Pipeline::unreached_bytes() {
  const std::scoped_lock lock(mutex_);
  if (milestones_.empty()) return 0;
  const device::QueryScope scope(stream_.device);
  while (!milestones_.empty() && milestones_.front().reached.ready()) {
    marked_bytes_ -= milestones_.front().bytes;
    milestones_.pop_front();
  }
  return marked_bytes_;
}

Totals Pipeline::take_totals() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(totals_, {});
}

void Pipeline::close() noexcept {
  std::thread thread;
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
    thread = std::move(thread_);
  }
  work_.notify_one();
  if (thread.joinable()) thread.join();
}

void Pipeline::advance(Transfer& transfer, Stage stage) {
  {
    const std::scoped_lock lock(mutex_);
    transfer.stage = stage;
  }
  progress_.notify_all();
  if (stage == Stage::kSourcesRead) transfer.copies.clear();
}

void Pipeline::issue(const std::shared_ptr<Transfer>& transfer) {
  bool in_place = false;
  try {
    const device::QueryScope scope(stream_.device);
    in_place = stager_.issue(transfer->copies);
    transfer->copied = device::Event(stream_, device::Timing::kOff);
  } catch (const std::exception& error) {
    stager_.abandon();
    transfer->error = error.what();
    in_place = false;
  }
  // From here on the stream's order protects the targets, even if they are freed.
  for (Copy& copy : transfer->copies) copy.target_owner = nullptr;
  if (in_place) reading_.push_back(transfer);
  advance(*transfer, in_place ? Stage::kIssued : Stage::kSourcesRead);
}

// Returns whether copies are still in flight.
bool Pipeline::retire() {
  bool in_flight = false;
  size_t read = 0;
  try {
    const device::QueryScope scope(stream_.device);
    while (read < reading_.size() && reading_[read]->copied.ready()) ++read;
    in_flight = stager_.reclaim() || read < reading_.size();
  } catch (const device::Error&) {  // a lasting error fails the next transfer, which reports it
    stager_.abandon();
    read = reading_.size();
  }
  for (; read > 0; --read, reading_.pop_front()) advance(*reading_.front(), Stage::kSourcesRead);
  const Totals added = std::exchange(stager_.totals, {});
  const std::scoped_lock lock(mutex_);
  totals_ = {totals_.staging_ms + added.staging_ms, totals_.copy_ms + added.copy_ms,
             totals_.bytes + added.bytes};
  return in_flight;
}

void Pipeline::run() {
  pthread_setname_np(pthread_self(), "torchpace-copy");
  for (bool in_flight = false;; in_flight = retire()) {
    std::unique_lock lock(mutex_);
    if (in_flight) {
      // Someone may be waiting for pinned sources; mere blocks can be taken back at leisure.
      const auto pause = reading_.empty() && !closing_ ? 2000us : 100us;
      work_.wait_for(lock, pause, [&] { return !queue_.empty(); });
    } else {
      work_.wait(lock, [&] { return !queue_.empty() || closing_; });
      if (queue_.empty()) return;
    }
    if (queue_.empty()) continue;
    const auto transfer = std::move(queue_.front());
    queue_.pop_front();
    const bool cancelled = closing_;
    lock.unlock();
    if (cancelled) {
      transfer->error = "the iterator was closed";
      advance(*transfer, Stage::kSourcesRead);
    } else {
      issue(transfer);
    }
  }
}

}  // namespace torchpace::prefetch
