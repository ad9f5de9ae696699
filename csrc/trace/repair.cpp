#include "trace/repair.h"

#include <algorithm>
#include <cstdio>
#include <optional>

#include "trace/text.h"

namespace torchpace::trace {
namespace {

constexpr size_t kLongestKey = 200;

// The key at `p`, if `"key":` stands there.
std::optional<std::string_view> key_at(const char* p) {
  if (*p != '"') return std::nullopt;
  const char* quote = skip_string_body(p + 1);
  const std::string_view key(p + 1, quote);
  if (*quote != '"' || key.size() > kLongestKey || *skip_space(quote + 1) != ':')
    return std::nullopt;
  return key;
}

bool is_event_key(std::string_view key) {
  constexpr std::array<std::string_view, 12> kKeys{"pid",  "tid", "ts", "dur", "ph",    "cat",
                                                   "args", "id",  "s",  "bp",  "cname", "tts"};
  return std::ranges::find(kKeys, key) != kKeys.end();
}

bool closes_string(const char* quote, const char* end, Place place) {
  const char* p = skip_space(quote + 1);
  const char closer = place == Place::kInArray ? ']' : '}';
  if (*p == ',') {
    p = skip_space(p + 1);
    if (place == Place::kInArray)
      return std::string_view("\"[{-],").find(*p) != std::string_view::npos || is_digit(*p);
    while (*p == ',') p = skip_space(p + 1);
    if (const auto key = key_at(p)) return place != Place::kEventName || is_event_key(*key);
  }
  if (*p != closer) return false;
  p = skip_space(p + 1);
  return *p == ',' || *p == '}' || *p == ']' || p == end;
}

bool has_valid_escapes(const char* p, const char* end) {
  while ((p = std::find(p, end, '\\')) != end) {
    const size_t length = escape_length(p);
    if (length == 0 || length > static_cast<size_t>(end - p)) return false;
    p += length;
  }
  return true;
}

void escape_body(const char* p, const char* end, std::vector<Edit>& edits) {
  // One bad escape shows that the writer escaped nothing: in C:\new\x, the \n is no newline.
  const bool is_escaped = has_valid_escapes(p, end);
  while ((p = find_special(p)) < end) {
    const auto byte = static_cast<unsigned char>(*p);
    size_t length = 1;
    if (byte == '"') {
      edits.emplace_back(p, 0, Repair::kQuote, "\\");
    } else if (byte == '\\' && is_escaped) {
      length = escape_length(p);
    } else if (byte == '\\') {
      edits.emplace_back(p, 0, Repair::kBackslash, "\\");
    } else if (byte < ' ') {
      Edit& edit = edits.emplace_back(p, 1, Repair::kControl);
      std::snprintf(edit.text.data(), edit.text.size(), "\\u%04x", byte);
    } else if (utf8_length(p) == 0) {
      edits.emplace_back(p, 1, Repair::kEncoding, "\\ufffd");
    } else {
      length = utf8_length(p);
    }
    p += length;
  }
}

}  // namespace

const char* repair_string(const char* body, const char* end, Place place,
                          std::vector<Edit>& edits) {
  const char* quote = skip_string_body(body);
  if (*quote == '"' && closes_string(quote, end, place)) return quote;
  for (quote = body; (quote = std::find(quote, end, '"')) != end; ++quote) {
    if (closes_string(quote, end, place)) {
      escape_body(body, quote, edits);
      return quote;
    }
    if (key_at(quote) == "ph") return nullptr;
  }
  return end;
}

}  // namespace torchpace::trace
