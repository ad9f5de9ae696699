#include "shards/block.h"

#include "shards/checksum.h"

namespace torchpace::shards {
namespace {

uint32_t little_endian(std::string_view bytes, size_t at) {
  uint32_t value = 0;
  for (size_t i = 4; i-- > 0;) value = value << 8 | static_cast<uint8_t>(bytes[at + i]);
  return value;
}

}  // namespace

uint32_t size_in(std::string_view records, size_t sample) {
  return little_endian(records, sample * kRecordBytes);
}

void Block::unpack(std::string_view records, std::string_view tar) {
  uint64_t budget = unpacked_size;
  for (size_t i = 0; i < records.size() / kRecordBytes; ++i) {
    const std::string_view own = tar.substr(0, size_in(records, i));
    tar.remove_prefix(own.size());
    try {
      if (own.size() < size_in(records, i)) throw Damage("the shard is truncated");
      if (checksum(own) != little_endian(records, i * kRecordBytes + 4)) {
        throw Damage("its bytes do not match the checksum in the index");
      }
      read_members(own, is_packed, budget, members);
    } catch (const Damage& damage) {
      errors[i] = damage.what();
    }
    edges.push_back(members.list.size());
  }
}

void Block::warm(size_t sample, size_t distance) const {
  constexpr size_t kLine = 64, kMostBytes = 1024;  // the processor sees by itself how it goes on
  if (sample + 1 >= edges.size()) return;
  if (distance == kWarmings) return __builtin_prefetch(&edges[sample]);
  for (size_t i = edges[sample]; i < edges[sample + 1]; ++i) {
    const Member& member = members.list[i];
    __builtin_prefetch(&member);
    if (distance > 1) continue;
    __builtin_prefetch(member.name.data());
    for (size_t at = 0; at < std::min(member.bytes.size(), kMostBytes); at += kLine) {
      __builtin_prefetch(&member.bytes[at]);
    }
  }
}

}  // namespace torchpace::shards
