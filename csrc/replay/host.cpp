#include "replay/host.h"

namespace torchpace::replay {
namespace {

using Segments = std::vector<Segment>;

// A stretch between two launches is host work if it is longer than either. So says the gauge too.
constexpr Time kLongStretch = 2'000'000;
constexpr double kLongShare = 0.1;  // of a step
constexpr size_t kMostLanes = 16;

void append(Segments& segments, const Segment& next) {
  if (next.end <= next.start) return;
  Segment* last = segments.empty() ? nullptr : &segments.back();
  if (last != nullptr && last->end == next.start && last->place == next.place &&
      last->cause == next.cause && last->collective == next.collective) {
    last->end = next.end;
  } else {
    segments.push_back(next);
  }
}

Segment inside(Segment outer, const Slice& slice, Roles roles) {
  Place& place = outer.place;
  if ((roles[slice.name] & kIsInput) != 0) outer.cause = Cause::kInput;
  if (slice.kind == Slice::Kind::kAnnotation) {
    place.timer = slice.name;
  } else if (slice.kind == Slice::Kind::kFrame) {
    if ((roles[slice.name] & kIsUsers) != 0) place.line = slice.name;
  } else if (place.operation == kNone) {
    place.operation = slice.name;
  }
  outer.end = std::min(outer.end, slice.end);
  return outer;
}

Segments flattened(const Excerpt& excerpt, uint32_t lane, bool of_frames, Roles roles) {
  Segments segments, open{{{-kNever, kNever}}};
  Time clock = -kNever;
  const auto advance = [&](Time time) {
    for (;; open.pop_back()) {
      Segment segment = open.back();
      segment.start = clock;
      segment.end = std::min(segment.end, time);
      append(segments, segment);
      clock = std::max(clock, segment.end);
      if (open.size() == 1 || open.back().end > time) return;
    }
  };
  for (const Slice& slice : excerpt.host) {
    if (slice.lane != lane || (slice.kind == Slice::Kind::kFrame) != of_frames) continue;
    advance(slice.start);
    open.push_back(inside(open.back(), slice, roles));
  }
  advance(kNever);
  return segments;
}

// Calls change(segment, top) for the parts of `base` that lie under one of `tops`, which are in the
// order of their starts.
template <typename Tops, typename Change>
void overlay(Segments& base, const Tops& tops, Change change) {
  Segments result;
  result.reserve(base.size() + 2 * tops.size());
  auto top = tops.begin();
  for (const Segment& whole : base) {
    for (Time clock = whole.start; clock < whole.end;) {
      while (top != tops.end() && top->end <= clock) ++top;
      Segment part = whole;
      part.start = clock;
      const bool is_under = top != tops.end() && top->start <= clock;
      if (top != tops.end()) part.end = std::min(whole.end, is_under ? top->end : top->start);
      if (is_under) change(part, *top);
      append(result, part);
      clock = part.end;
    }
  }
  base = std::move(result);
}

// Frames do not nest with the rest: an annotation begins inside one call and ends inside another.
Segments of_lane(const Excerpt& excerpt, uint32_t lane, Roles roles) {
  Segments segments = flattened(excerpt, lane, false, roles);
  overlay(segments, flattened(excerpt, lane, true, roles), [](Segment& part, const Segment& frame) {
    part.place.line = frame.place.line;
    if (frame.cause == Cause::kInput) part.cause = Cause::kInput;
  });
  return segments;
}

void add_other_lanes(Segments& segments, const Excerpt& excerpt, const Graph& graph,
                     const Steps& steps, Roles roles) {
  std::set<uint32_t> lanes = graph.lanes;
  for (const Slice& slice : excerpt.host) {
    const bool may_be_autograd = graph.nodes.empty() && slice.kind == Slice::Kind::kOperator;
    if (may_be_autograd && excerpt.names.text_of(slice.name).starts_with("autograd::engine"))
      lanes.insert(slice.lane);
  }
  lanes.erase(steps.lane);
  while (lanes.size() > kMostLanes) lanes.erase(std::prev(lanes.end()));
  for (const uint32_t lane : lanes) {
    Segments tops = of_lane(excerpt, lane, roles);
    std::erase_if(tops, [](const Segment& each) { return each.place.operation == kNone; });
    overlay(segments, tops, [](Segment& part, const Segment& top) {
      if (part.cause == Cause::kInput) return;
      part.place.operation = top.place.operation;
      if (top.place.line != kNone) part.place.line = top.place.line;
    });
  }
}

void add_collectives(Segments& segments, const Excerpt& excerpt, Roles roles) {
  Segments tops;
  for (uint32_t i = 0; i < excerpt.host.size(); ++i) {
    const Slice& slice = excerpt.host[i];
    if ((roles[slice.name] & kIsCollective) != 0)
      tops.push_back({slice, {}, Cause::kCommunication, i});
  }
  overlay(segments, tops, [](Segment& part, const Segment& top) {
    if (part.cause == Cause::kInput || part.place.operation != kNone) return;
    part.cause = Cause::kCommunication;
    part.collective = top.collective;
  });
}

void mark_long_stretches(Segments& segments, const Graph& graph, const Steps& steps) {
  const Time step = steps.device.length() / static_cast<double>(steps.count());
  const Time limit = std::min(kLongStretch, kLongShare * step);
  std::vector<Interval> stretches;
  Time from = steps.host.start;
  const auto reach = [&](Time to, Time next) {
    Time own = 0;
    for_each_in(segments, {from, to}, [&](const Segment& segment, Interval part) {
      own += segment.cause == Cause::kLaunch ? part.length() : 0;
    });
    if (own > limit) stretches.push_back({from, to});
    from = std::max(from, next);
  };
  for (const Node& node : graph.nodes) reach(node.launch, node.launch);
  for (const Segment& segment : segments) {
    if (graph.nodes.empty() && segment.place.operation != kNone) reach(segment.start, segment.end);
  }
  reach(steps.host.end, steps.host.end);
  overlay(segments, stretches, [](Segment& part, const Interval&) {
    if (part.cause == Cause::kLaunch) part.cause = Cause::kHost;
  });
}

}  // namespace

std::vector<Segment> host_segments(const Excerpt& excerpt, const Graph& graph, const Steps& steps,
                                   Roles roles) {
  Segments segments = of_lane(excerpt, steps.lane, roles);
  add_other_lanes(segments, excerpt, graph, steps, roles);
  add_collectives(segments, excerpt, roles);
  overlay(segments, graph.waits, [](Segment& part, const HostWait& wait) {
    part.cause = wait.kind == trace::Wait::kNone ? Cause::kQueue : Cause::kSync;
  });
  mark_long_stretches(segments, graph, steps);
  for (Segment& segment : segments) {
    if (graph.nodes.empty() && segment.cause == Cause::kLaunch) segment.cause = Cause::kCompute;
  }
  return segments;
}

}  // namespace torchpace::replay
