#pragma once

#include "trace/trim.h"

namespace torchpace::trace {

struct FilterOptions {
  TrimOptions trim;
  bool salvage = false;
  bool compress = false;
};

struct FilterResult {
  ScanResult scan;
  std::map<std::string, uint64_t> removed;  // by reason
};

// Reads `input` twice: a stream's first kernel can come after its waits. All three are open files.
FilterResult filter(int input, int output, int scratch, const FilterOptions& options,
                    const Progress& progress);

}  // namespace torchpace::trace
