#pragma once

#include <algorithm>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

namespace torchpace::shards {

struct Bytes {
  std::unique_ptr<char[]> data;
  size_t size = 0;

  Bytes() = default;
  explicit Bytes(size_t size) : data(std::make_unique_for_overwrite<char[]>(size)), size(size) {}
  std::string_view view() const { return {data.get(), size}; }
};

struct Member {
  std::string_view name;
  std::string_view bytes;
  Bytes own;  // what holds the bytes, if they are many enough to be handed over without a copy
};

// A block's members. Small ones share their memory, since it is freed by a thread that has better
// things to do, and in an order that defeats its caches.
class Members {
 public:
  // Returns where its bytes go.
  char* add(std::string_view name, size_t size) {
    Member& member = list.emplace_back();
    char* text = room_for(name.size());
    member.name = {text, name.copy(text, name.size())};
    char* bytes = size < kLarge ? room_for(size) : (member.own = Bytes(size)).data.get();
    member.bytes = {bytes, size};
    return bytes;
  }

  std::vector<Member> list;

 private:
  static constexpr size_t kLarge = 8 << 10, kChunk = 120 << 10;

  char* room_for(size_t size) {
    if (chunks_.empty() || used_ + size > chunks_.back().size) {
      chunks_.emplace_back(std::max(size, kChunk));
      used_ = 0;
    }
    return chunks_.back().data.get() + std::exchange(used_, used_ + size);
  }

  std::vector<Bytes> chunks_;
  size_t used_ = 0;
};

}  // namespace torchpace::shards
