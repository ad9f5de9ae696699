// What the training threads were doing, as one line of segments.
#pragma once

#include "replay/steps.h"

namespace torchpace::replay {

// The first six are the verdicts that a change can remove.
enum class Cause : uint8_t {
  kInput,
  kLaunch,
  kHost,
  kSync,
  kTransfer,
  kCommunication,
  kQueue,  // the host waits for room in the launch queue; or the device is between two kernels
  kUnknown,
  kCompute,  // only without a device
};
inline constexpr std::array kCauseNames{
    "input",         "launch",          "host",    "sync",   "transfer",
    "communication", "between_kernels", "unknown", "compute"};

// What the caller knows of a name, as bits.
enum Role : uint8_t {
  kIsInput = 1,       // an annotation or a frame
  kIsUsers = 2,       // a frame
  kIsCollective = 4,  // an annotation or operator, on a thread of gloo's
};

// Names, or kNone.
struct Place {
  uint32_t timer = kNone;      // the innermost annotation
  uint32_t operation = kNone;  // the outermost operator or call inside that
  uint32_t line = kNone;       // the innermost frame of the user's
  auto operator<=>(const Place&) const = default;
};

struct Segment : Interval {
  Place place;
  Cause cause = Cause::kLaunch;
  uint32_t collective = kNone;  // in Excerpt::host, where that is the cause
};

using Roles = std::span<const uint8_t>;  // by name

// They touch, and reach from -kNever to kNever.
std::vector<Segment> host_segments(const Excerpt& excerpt, const Graph& graph, const Steps& steps,
                                   Roles roles);

// Calls visit(item, part) for the part of each item that lies in `time`. They must not overlap.
template <typename Item, typename Visit>
void for_each_in(const std::vector<Item>& items, Interval time, Visit visit) {
  auto item = std::ranges::upper_bound(items, time.start, {}, &Item::end);
  for (; item != items.end() && item->start < time.end && time.start < time.end; ++item) {
    visit(*item, Interval{std::max(item->start, time.start), std::min(item->end, time.end)});
  }
}

inline const Segment& segment_at(const std::vector<Segment>& segments, Time time) {
  return *std::ranges::lower_bound(segments, time, {}, &Segment::end);
}

}  // namespace torchpace::replay
