#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace torchpace::trace {

using Ns = int64_t;

enum class Category : uint8_t {
  kOther,
  kKernel,
  kCopy,
  kMemset,
  kSync,
  kLaunch,      // a host call into a device's runtime or driver
  kOperator,    // other host activity
  kAnnotation,  // record_function, on the host
  kGpuAnnotation,
};

inline bool is_work(Category category) {
  return category == Category::kKernel || category == Category::kCopy ||
         category == Category::kMemset;
}

struct StreamId {
  static constexpr int64_t kNone = -1;
  int64_t device = 0;
  int64_t stream = kNone;
  auto operator<=>(const StreamId&) const = default;
};

// Empty for what is no integer, or does not fit.
std::optional<int64_t> integer_of(std::string_view text);
// Microseconds, exactly to the nanosecond. Empty past the year 2065.
std::optional<Ns> time_of(std::string_view text);

// The fields that we read, as they stand in the file, less the quotes of strings. They last until
// the scanner moves on.
struct Event {
  std::string_view ph, cat, name, pid, tid, ts, dur, id, args;
  std::string_view device, stream, original_stream, correlation, bytes, sync_kind,
      label;  // in args, as are the next
  std::string_view awaited_stream, awaited_record, group;

  char phase() const { return ph.size() == 1 ? ph[0] : '\0'; }
  bool is_flow() const { return phase() == 's' || phase() == 't' || phase() == 'f'; }
  Category category() const;
  // Whether it is a record_function, in any year's format.
  bool is_annotation() const;
  StreamId stream_id() const;
  std::string_view kind_of_sync() const { return sync_kind.empty() ? name : sync_kind; }
  // N in "ProfilerStep#N".
  std::optional<int64_t> step_number() const;
};

}  // namespace torchpace::trace
