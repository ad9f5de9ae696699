// A sample as bytes of a tar file. docs/shards.md describes the formats.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace torchpace::shards {

// Bytes that are not what was packed.
struct Damage : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Bytes {
  std::unique_ptr<char[]> data;
  size_t size = 0;

  explicit Bytes(size_t size = 0)
      : data(std::make_unique_for_overwrite<char[]>(size + 1)), size(size) {}
  std::string_view view() const { return {data.get(), size}; }
};

struct Member {
  std::string name;
  Bytes bytes;
};

uint32_t checksum(std::string_view bytes);

// The regular files. In a pack, a name loses the sample's key, and a gzipped member is unpacked.
// Throws Damage, also where the members would come to more than `budget` bytes, which it lowers.
std::vector<Member> read_members(std::string_view tar, bool is_packed, uint64_t& budget);

}  // namespace torchpace::shards
