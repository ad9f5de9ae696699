// A sample as bytes of a tar file. docs/shards.md describes the formats.
#pragma once

#include <cstdint>
#include <stdexcept>

#include "shards/members.h"

namespace torchpace::shards {

// Bytes that are not what was packed.
struct Damage : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Adds the regular files. In a pack, a name loses its key, and a gzipped member is unpacked.
// Throws Damage, also where the members would come to more than `budget` bytes, which it lowers.
void read_members(std::string_view tar, bool is_packed, uint64_t& budget, Members& members);

}  // namespace torchpace::shards
