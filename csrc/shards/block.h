#pragma once

#include <atomic>
#include <map>
#include <string>

#include "shards/tar.h"

namespace torchpace::shards {

constexpr uint64_t kRecordBytes = 8;  // in the index: a size and a checksum for each sample

uint32_t size_in(std::string_view records, size_t sample);

// A run of samples that is read in one go. Every number may come from a damaged index.
struct Block {
  std::string shard;
  uint64_t offset = 0;
  uint64_t size = 0;
  uint64_t unpacked_size = 0;
  uint64_t records_offset = 0;
  uint32_t count = 0;
  uint32_t first_wanted = 0;
  uint32_t wanted = 0;
  bool is_packed = true;  // or else the tar is one that others wrote

  // Readable once `is_done`. Samples are numbered from the first wanted one.
  Members members;
  std::vector<size_t> edges{0};          // of the samples, among the members
  std::map<size_t, std::string> errors;  // of single samples
  std::string error;                     // for all of them
  std::atomic<bool> is_done = false;

  // Verifies and unpacks the wanted samples, given their records and their part of the tar.
  void unpack(std::string_view records, std::string_view tar);

  // Brings a sample into the processor's cache, a pointer further each time that it comes nearer.
  static constexpr size_t kWarmings = 3;
  void warm(size_t sample, size_t distance) const;
};

}  // namespace torchpace::shards
