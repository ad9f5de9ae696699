#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "device/event.h"

namespace torchpace::prefetch {

// Bytes to move from the host to the device. The owners keep both ends alive.
struct Copy {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  size_t bytes = 0;
  std::shared_ptr<void> source_owner;
  std::shared_ptr<void> target_owner;
};

// One batch on its way. The pipeline's thread writes it; others read what its stage has published.
struct Transfer {
  enum class Stage : uint8_t {
    kQueued,
    kIssued,       // `copied` or `error` is set
    kSourcesRead,  // the sources may be overwritten
  };

  std::vector<Copy> copies;
  std::atomic<Stage> stage = Stage::kQueued;
  device::Event copied;
  std::string error;
};

// Sums since the last time they were taken.
struct Totals {
  double staging_ms = 0;
  double copy_ms = 0;
  size_t bytes = 0;
  size_t timed_bytes = 0;  // those whose copies have finished, and are in copy_ms
};

}  // namespace torchpace::prefetch
