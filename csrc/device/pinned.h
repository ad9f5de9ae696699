#pragma once

#include <cstddef>
#include <memory>

namespace torchpace::device {

// Page-locked memory on loan from a process-wide pool, which never frees: cudaFreeHost would wait
// for the GPU. Thread-safe. Drop a block only once the copies that use it have finished.
class PinnedBlock {
 public:
  PinnedBlock() = default;
  // `bytes` is rounded up to a power of two. Needs a DeviceScope.
  PinnedBlock(int device, size_t bytes);

  std::byte* data() const { return data_.get(); }
  size_t size() const { return data_.get_deleter().size; }
  // Keeps the block out of the pool for good, for when its copy's end cannot be known.
  void abandon() noexcept { [[maybe_unused]] const std::byte* lost = data_.release(); }

 private:
  struct GiveBack {
    size_t size;
    void operator()(std::byte* data) const noexcept;
  };
  std::unique_ptr<std::byte, GiveBack> data_;
};

// Needs a QueryScope.
bool is_pinned(const void* pointer);

}  // namespace torchpace::device
