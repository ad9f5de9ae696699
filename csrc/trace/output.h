#pragma once

#include <future>
#include <string_view>

#include "trace/channel.h"

namespace torchpace::trace {

// Buffers writes. If asked to compress, it does so on a thread of its own.
class Output {
 public:
  Output(int descriptor, bool compress);
  Output(const Output&) = delete;
  Output& operator=(const Output&) = delete;
  ~Output() { blocks_.close(); }

  void write(std::string_view bytes) {
    block_.append(bytes);
    if (block_.size() >= kBlock) send();
  }
  // Only after this is the output whole.
  void finish();

 private:
  static constexpr size_t kBlock = 256 << 10;

  void send();
  void deflate_all();

  int descriptor_;
  std::string block_;
  Channel blocks_;
  std::future<void> writer_;  // only when compressing
};

}  // namespace torchpace::trace
