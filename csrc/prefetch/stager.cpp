#include "prefetch/stager.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstring>
#include <thread>

#include "clock.h"

namespace torchpace::prefetch {
namespace {

constexpr size_t kSmallestBlock = 64 << 10;
constexpr size_t kLargestBlock = 4 << 20;
constexpr size_t kAlignment = 256;

size_t aligned(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

}  // namespace

Stager::Stager(device::Stream stream, size_t max_pinned_bytes)
    : stream_(stream),
      cap_(max_pinned_bytes),
      largest_block_(std::clamp(std::bit_floor(cap_ / 4), kSmallestBlock, kLargestBlock)) {}

bool Stager::issue(std::span<const Copy> copies, const std::atomic<bool>& cancelled) {
  std::vector<Copy> pinned;
  std::vector<Copy> pageable;
  size_t left = 0;
  for (const Copy& copy : copies) {
    const bool direct = device::is_pinned(copy.from);
    (direct ? pinned : pageable).push_back({copy.from, copy.to, copy.bytes});
    if (!direct) left += aligned(copy.bytes);
    totals.bytes += copy.bytes;
  }
  if (!pinned.empty()) send(pinned, {});

  for (auto next = pageable.begin(); next != pageable.end();) {
    device::PinnedBlock block = take_block(left, cancelled);
    std::vector<Copy> pieces;
    const Ns start = now();
    for (size_t used = 0; next != pageable.end() && used < block.size();) {
      const size_t bytes = std::min(next->bytes, block.size() - used);
      std::memcpy(block.data() + used, next->from, bytes);
      pieces.push_back({block.data() + used, next->to, bytes});
      used += aligned(bytes);
      left -= aligned(bytes);
      *next = {next->from + bytes, next->to + bytes, next->bytes - bytes};
      if (next->bytes == 0) ++next;
    }
    totals.staging_ms += to_ms(now() - start);
    send(pieces, std::move(block));
  }
  return !pinned.empty();
}

void Stager::send(std::span<const Copy> pieces, device::PinnedBlock block) {
  Flight& flight = flights_.emplace_back(Flight{std::move(block)});
  flight.begin = device::Event(stream_, device::Timing::kOn);
  for (const Copy& piece : pieces) device::copy_async(piece.to, piece.from, piece.bytes, stream_);
  for (const Copy& piece : pieces) flight.bytes += piece.bytes;
  flight.end = device::Event(stream_, device::Timing::kOn);
}

device::PinnedBlock Stager::take_block(size_t wanted, const std::atomic<bool>& cancelled) {
  wanted = std::clamp(std::bit_ceil(wanted), kSmallestBlock, largest_block_);
  for (;;) {
    reclaim();
    // Idle blocks are sorted by size: take the first that fits, or when at the cap, the largest.
    auto fit = std::ranges::lower_bound(idle_, wanted, {}, &device::PinnedBlock::size);
    if (fit == idle_.end() && leased_ + wanted <= cap_) {
      device::PinnedBlock block(stream_.device, wanted);
      leased_ += wanted;
      return block;
    }
    if (!idle_.empty()) {
      if (fit == idle_.end()) --fit;
      device::PinnedBlock block = std::move(*fit);
      idle_.erase(fit);
      return block;
    }
    if (cancelled) throw Cancelled();
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

bool Stager::reclaim() {
  while (!flights_.empty()) {
    Flight& flight = flights_.front();
    const auto ms = flight.end.ms_since(flight.begin);
    if (!ms) return true;
    totals.copy_ms += flight.bytes > 0 ? *ms : 0;
    totals.timed_bytes += flight.bytes;
    if (flight.block.data() != nullptr) {
      const auto place =
          std::ranges::lower_bound(idle_, flight.block.size(), {}, &device::PinnedBlock::size);
      idle_.insert(place, std::move(flight.block));
    }
    flights_.pop_front();
  }
  return false;
}

void Stager::forget_totals() {
  for (Flight& flight : flights_) flight.bytes = 0;
}

void Stager::abandon() noexcept {
  if (flights_.empty() || flights_.back().end) return;
  Flight& flight = flights_.back();
  leased_ -= flight.block.size();
  flight.block.abandon();
  flights_.pop_back();
}

}  // namespace torchpace::prefetch
