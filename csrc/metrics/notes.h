#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace torchpace::metrics {

// Why something was not measured. Python holds the wording, under the names below.
enum class Note : uint8_t {
  kSpanCaptured,
  kValueCaptured,
  kValueUnreadable,
  kTooManyNames,
  kTooManyInFlight,
  kCudaError,
};

constexpr std::array kNoteNames{"span_captured",  "value_captured",     "value_unreadable",
                                "too_many_names", "too_many_in_flight", "cuda_error"};

struct Notes {
  std::array<int64_t, kNoteNames.size()> counts{};
  std::array<std::string, kNoteNames.size()> details;  // of each kind's first case
  std::vector<Note> untold;

  void add(Note note, std::string_view detail = {}) {
    const auto index = static_cast<size_t>(note);
    if (counts[index]++ > 0) return;
    details[index] = detail;
    untold.push_back(note);
  }
};

}  // namespace torchpace::metrics
