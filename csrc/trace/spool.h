#pragma once

#include <unistd.h>

#include <type_traits>
#include <vector>

#include "trace/write_all.h"

namespace torchpace::trace {

// A list that is only appended to and walked. Beyond a few megabytes it lives in a scratch file.
template <typename Record>
class Spool {
  static_assert(std::is_trivially_copyable_v<Record>);

 public:
  explicit Spool(int scratch) : scratch_(scratch) { tail_.reserve(kInMemory); }

  void push(const Record& record) {
    if (tail_.size() == kInMemory) {
      write_all(scratch_, {reinterpret_cast<const char*>(tail_.data()), kBytes},
                "writing a scratch file");
      ++spilled_;
      tail_.clear();
    }
    tail_.push_back(record);
  }

  template <typename Visit>
  void for_each(Visit visit) const {
    std::vector<Record> part(spilled_ > 0 ? kInMemory : 0);
    for (size_t i = 0; i < spilled_; ++i) {
      if (pread(scratch_, part.data(), kBytes, static_cast<off_t>(i * kBytes)) != kBytes) {
        throw_errno("reading a scratch file");
      }
      for (const Record& record : part) visit(record);
    }
    for (const Record& record : tail_) visit(record);
  }

 private:
  static constexpr size_t kInMemory = 1 << 17;
  static constexpr ssize_t kBytes = kInMemory * sizeof(Record);

  int scratch_;
  size_t spilled_ = 0;
  std::vector<Record> tail_;
};

}  // namespace torchpace::trace
