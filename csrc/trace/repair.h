// The invalid JSON that PyTorch writes, and the edits that make it valid.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

namespace torchpace::trace {

enum class Repair : uint8_t {
  kQuote,
  kBackslash,
  kControl,
  kEncoding,
  kNumber,
  kMissingValue,
  kComma,
  kUncounted,  // the second half of a repair, or no fault of PyTorch's
};

inline constexpr std::array kRepairNames{"raw_quotes",   "bare_backslashes", "control_characters",
                                         "invalid_utf8", "bare_numbers",     "missing_values",
                                         "stray_commas"};

// Replaces `length` bytes at `at` with `text`.
struct Edit {
  const char* at = nullptr;
  uint32_t length = 0;
  Repair kind = Repair::kUncounted;
  std::array<char, 7> text{};  // ends at a NUL

  Edit(const char* at, uint32_t length, Repair kind, std::string_view replacement = {})
      : at(at), length(length), kind(kind) {
    replacement.copy(text.data(), text.size() - 1);
  }
};

enum class Place : uint8_t { kEventName, kInObject, kInArray };

// For a string whose body starts at `body`, in a buffer that ends at `end`: finds the quote that
// really closes it, which is the first with JSON's structure behind it, and adds the edits.
// Returns `end` where the buffer ends first, and null where the string cannot be told from the
// events after it.
const char* repair_string(const char* body, const char* end, Place place, std::vector<Edit>& edits);

}  // namespace torchpace::trace
