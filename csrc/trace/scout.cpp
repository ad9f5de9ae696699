#include "trace/scout.h"

#include "trace/parser.h"

namespace torchpace::trace {
namespace {

constexpr size_t kMostEvents = 1 << 14;

// The first '{' after a '}' and a comma, or null.
const char* likely_event(std::string_view text) {
  const size_t most = std::min<size_t>(text.size(), 64 << 10);
  for (size_t at = 0; (at = text.substr(0, most).find("},", at)) != std::string_view::npos;) {
    at += 2;
    if (const char* next = skip_space(text.data() + at); *next == '{') return next;
  }
  return nullptr;
}

}  // namespace

void Scout::start(const char* begin, const char* end, ptrdiff_t margin) {
  next_ = likely_event({begin + (end - begin) / 2, end});
  if (next_ == nullptr) return;
  working_ = std::async(&Scout::parse, this, next_, end, margin);  // deferred if threads run out
}

void Scout::stop() {
  working_ = {};  // waits
  next_ = nullptr;
  taken_ = 0;
  found_.clear();
}

void Scout::parse(const char* position, const char* end, ptrdiff_t margin) {
  std::vector<Edit> none;
  Parser<false> parser(end, none);
  while (found_.size() < kMostEvents) {
    Found& found = found_.emplace_back(Found{.begin = position});
    found.end = parser.parse_event(position, found.event);
    if (found.end == nullptr || end - found.end < margin || *found.end != ',') {
      found_.pop_back();
      return;
    }
    position = skip_space(found.end + 1);
  }
}

}  // namespace torchpace::trace
