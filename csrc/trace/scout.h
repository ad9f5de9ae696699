#pragma once

#include <future>
#include <vector>

#include "trace/event.h"

namespace torchpace::trace {

// Parses the later events of the scanner's buffer on another thread.
//
// It has to guess where an event begins. The scanner uses what was found only if its own parse
// arrives at that very byte, so a wrong guess costs time and nothing else. Whatever is not a valid
// event with a comma after it is left to the scanner.
class Scout {
 public:
  struct Found {
    const char* begin = nullptr;
    const char* end = nullptr;
    Event event;
  };

  // The buffer must stay as it is until `stop`. Nothing is found in its last `margin` bytes.
  void start(const char* begin, const char* end, ptrdiff_t margin);
  void stop();

  // The event that begins there, or null. Ask in the order of the file.
  const Found* found_at(const char* position) {
    if (position != next_) return nullptr;
    if (working_.valid()) working_.get();
    if (taken_ == found_.size()) return nullptr;
    next_ = taken_ + 1 < found_.size() ? found_[taken_ + 1].begin : nullptr;
    return &found_[taken_++];
  }

 private:
  void parse(const char* position, const char* end, ptrdiff_t margin);

  const char* next_ = nullptr;
  size_t taken_ = 0;
  alignas(64) std::vector<Found> found_;  // the other thread's, until it is joined
  alignas(64) std::future<void> working_;
};

}  // namespace torchpace::trace
