#pragma once

#include <deque>
#include <span>

#include "device/pinned.h"
#include "prefetch/transfer.h"

namespace torchpace::prefetch {

struct Cancelled : std::runtime_error {
  Cancelled() : std::runtime_error("the iterator was closed") {}
};

// Copies through pinned blocks that add up to at most a cap. A batch goes through block by block,
// so it may be larger than the cap, and staging one block overlaps with copying the one before.
// For one thread, inside a QueryScope.
class Stager {
 public:
  Stager(device::Stream stream, size_t max_pinned_bytes);

  // Queues the copies, and waits only when every block is in use. Returns whether any source was
  // pinned already: those are copied in place, and must outlive the copy.
  bool issue(std::span<const Copy> copies, const std::atomic<bool>& cancelled);
  // Takes back the blocks whose copies have finished. Returns whether any is still in flight.
  bool reclaim();
  // After `issue` has failed: gives up the block, if any, whose copy has no event to end it.
  void abandon() noexcept;

  // Leaves what is in flight out of the totals, for a new owner.
  void forget_totals();

  Totals totals;

 private:
  struct Flight {
    device::PinnedBlock block;
    device::Event begin;
    device::Event end;
    size_t bytes = 0;
  };

  device::PinnedBlock take_block(size_t wanted, const std::atomic<bool>& cancelled);
  void send(std::span<const Copy> pieces, device::PinnedBlock block);

  device::Stream stream_;
  size_t cap_;
  size_t largest_block_;
  size_t leased_ = 0;
  std::vector<device::PinnedBlock> idle_;
  std::deque<Flight> flights_;
};

}  // namespace torchpace::prefetch
