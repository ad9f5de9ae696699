// Reads this process's memory where another thread may be changing or freeing it. The kernel does
// the copying, so a stale pointer gives an error or stale bytes, and never a crash.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace torchpace::frames {

class Memory {
 public:
  // What the calling thread's own frames refer to stands still, and is read directly.
  enum class Owner : uint8_t { kThisThread, kAnotherThread };
  explicit Memory(Owner owner) : owner_(owner) {}

  // Zero where it cannot be read. Values on one page are all from the moment of the first read.
  template <typename Value>
  Value get(const Value* address) {
    Value value{};
    // NOLINTNEXTLINE(bugprone-sizeof-expression,bugprone-multi-level-*): it may be a pointer
    if (!copy_from_page(&value, address, sizeof value)) has_failed = true;
    return value;
  }
  // Null for a torn pointer, whose members would not even have addresses.
  template <typename Value>
  const Value* follow(Value* const* address) {
    const Value* pointer = get(address);
    if (reinterpret_cast<uintptr_t>(pointer) % alignof(Value) == 0) return pointer;
    has_failed = true;
    return nullptr;
  }
  bool copy(void* to, const void* from, size_t bytes) const;
  // Copies `bytes` from each address, one after the other, with one system call.
  bool gather(void* to, std::span<const void* const> from, size_t bytes) const;

  bool has_failed = false;

 private:
  static constexpr size_t kPageBytes = 4096;
  static constexpr size_t kPages = 8;
  using Page = std::array<std::byte, kPageBytes>;

  bool copy_from_page(void* to, const void* from, size_t bytes);

  Owner owner_;
  std::array<const std::byte*, kPages> starts_{};
  std::unique_ptr<std::array<Page, kPages>> pages_;
  size_t pages_read_ = 0;
};

}  // namespace torchpace::frames
