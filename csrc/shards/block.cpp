#include "shards/block.h"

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
  samples.resize(records.size() / kRecordBytes);
  for (size_t i = 0; i < samples.size(); ++i) {
    const std::string_view own = tar.substr(0, size_in(records, i));
    tar.remove_prefix(own.size());
    try {
      if (own.size() < size_in(records, i)) throw Damage("the shard is truncated");
      if (checksum(own) != little_endian(records, i * kRecordBytes + 4)) {
        throw Damage("its bytes do not match the checksum in the index");
      }
      samples[i].members = read_members(own, is_packed, budget);
    } catch (const Damage& damage) {
      samples[i].error = damage.what();
    }
  }
}

}  // namespace torchpace::shards
