// Ranges in the "torchpace" NVTX domain. They cost a few nanoseconds where no tool listens.
// Start/end ranges, unlike push/pop, cover autograd's threads and may end in any order.
#pragma once

#include <cstdint>

namespace torchpace::device {

uint64_t start_range(const char* name) noexcept;
void end_range(uint64_t range) noexcept;

}  // namespace torchpace::device
