#pragma once

#include <unistd.h>

#include <string_view>

#include "trace/error.h"

namespace torchpace::trace {

inline void write_all(int descriptor, std::string_view bytes, const char* what) {
  while (!bytes.empty()) {
    const ssize_t size = ::write(descriptor, bytes.data(), bytes.size());
    if (size < 0 && errno == EINTR) continue;
    if (size < 0) throw_errno(what);
    bytes.remove_prefix(static_cast<size_t>(size));
  }
}

}  // namespace torchpace::trace
