#include "trace/summary.h"

#include <algorithm>
#include <tuple>

#include "trace/activity.h"

namespace torchpace::trace {
namespace {

// The length of the union of intervals that are added in the order of their starts.
struct Union {
  Ns total = 0;
  Ns reach = INT64_MIN;

  void add(const Interval& interval) {
    if (interval.end <= reach) return;
    total += interval.end - std::max(interval.start, reach);
    reach = interval.end;
  }
};

// Returns the gaps.
std::vector<Interval> add_unions(const std::vector<Work>& work, Summary& summary) {
  using enum Work::Kind;
  Union all, compute, copy, communication, compute_or_copy, compute_or_communication;
  std::map<StreamSummary*, Union> streams;
  std::vector<Interval> gaps;
  for (const Work& item : work) {
    if (&item != work.data() && item.start > all.reach) gaps.push_back({all.reach, item.start});
    all.add(item);
    streams[item.stream].add(item);
    (item.kind == kCompute ? compute : item.kind == kCopy ? copy : communication).add(item);
    if (item.kind != kCommunication) compute_or_copy.add(item);
    if (item.kind != kCopy) compute_or_communication.add(item);
  }
  for (const auto& [stream, busy] : streams) stream->busy = busy.total;
  summary.span = work.empty() ? 0 : all.reach - work.front().start;
  summary.busy = all.total;
  summary.compute = compute.total;
  summary.copy = copy.total;
  summary.communication = communication.total;
  summary.copy_overlap = copy.total - (compute_or_copy.total - compute.total);
  summary.communication_overlap =
      communication.total - (compute_or_communication.total - compute.total);
  return gaps;
}

void add_gaps(std::vector<Interval> gaps, size_t most, const Activity& activity, Summary& summary) {
  const auto middle = gaps.begin() + static_cast<ptrdiff_t>(std::min(most, gaps.size()));
  std::ranges::partial_sort(gaps, middle, {}, [](const Interval& gap) {
    return std::pair(gap.start - gap.end, gap.start);
  });
  gaps.erase(middle, gaps.end());
  using Choice = std::pair<std::pair<Ns, Ns>, uint32_t>;  // a score, and a name
  std::vector<std::optional<Choice>> hosts(gaps.size()), annotations(gaps.size());
  activity.host.for_each([&](const HostSlice& slice) {
    if (!activity.launching_lanes.contains(slice.lane)) return;
    for (size_t i = 0; i < gaps.size(); ++i) {
      const Ns from = std::max(slice.start, gaps[i].start), to = std::min(slice.end, gaps[i].end);
      if (to <= from) continue;
      const Ns half = (gaps[i].end - gaps[i].start) / 2;
      const Choice choice{{std::min(to - from, half), slice.start - slice.end}, slice.name};
      hosts[i] = std::max(hosts[i], std::optional(choice));
      if (slice.category == Category::kAnnotation && to - from >= half) {
        annotations[i] = std::max(annotations[i], std::optional(choice));
      }
    }
  });
  const auto name_of = [&](const std::optional<Choice>& choice) {
    return choice ? activity.names.text_of(choice->second) : "";
  };
  for (size_t i = 0; i < gaps.size(); ++i) {
    summary.gaps.push_back({gaps[i].start - activity.first_time, gaps[i].end - gaps[i].start,
                            name_of(hosts[i]), name_of(annotations[i])});
  }
}

// Work belongs to an annotation if its thread launched it meanwhile, or autograd's threads did.
void add_annotations(const Activity& activity, Summary& summary) {
  struct Launch {
    Ns time;
    uint32_t lane;
    uint32_t work;  // its place in the order of starts
  };
  std::vector<std::pair<int64_t, uint32_t>> by_correlation;
  by_correlation.reserve(activity.work.size());
  for (const Work& item : activity.work)
    by_correlation.emplace_back(item.correlation, by_correlation.size());
  std::ranges::sort(by_correlation);

  std::vector<Launch> launches;
  std::map<uint32_t, std::vector<HostSlice>> annotations;
  activity.host.for_each([&](const HostSlice& slice) {
    if (slice.category == Category::kAnnotation) annotations[slice.name].push_back(slice);
    if (slice.category != Category::kLaunch) return;
    auto match = std::ranges::lower_bound(by_correlation, std::pair(slice.correlation, 0U));
    // The bound keeps a damaged trace, whose ids all repeat, from multiplying them.
    for (; match != by_correlation.end() && match->first == slice.correlation &&
           launches.size() < 2 * activity.work.size();
         ++match) {
      launches.push_back({slice.start, slice.lane, match->second});
    }
  });
  std::ranges::sort(launches, {}, &Launch::time);

  for (const auto& [name, slices] : annotations) {
    std::vector<uint32_t> inside;
    for (const HostSlice& slice : slices) {
      auto launch = std::ranges::lower_bound(launches, slice.start, {}, &Launch::time);
      for (; launch != launches.end() && launch->time < slice.end; ++launch) {
        const bool is_backward =
            activity.autograd_lanes.contains(launch->lane) &&
            activity.lanes.process_of(launch->lane) == activity.lanes.process_of(slice.lane);
        if (launch->lane == slice.lane || is_backward) inside.push_back(launch->work);
      }
    }
    std::ranges::sort(inside);
    Union busy;
    for (const uint32_t item : inside) busy.add(activity.work[item]);
    summary.annotations[activity.names.text_of(name)] = {slices.size(), busy.total};
  }
}

}  // namespace

Summary summarize(int input, int scratch, size_t max_gaps, bool salvage, const Progress& progress) {
  Summary summary;
  Activity activity(summary, scratch);
  Source source(input, progress);
  summary.scan = scan(source, activity, salvage);
  std::ranges::sort(activity.work, {}, &Work::start);
  add_gaps(add_unions(activity.work, summary), max_gaps, activity, summary);
  add_annotations(activity, summary);
  for (const auto& [name, tally] : activity.kernels)
    summary.kernels[activity.names.text_of(name)] = tally;
  return summary;
}

}  // namespace torchpace::trace
