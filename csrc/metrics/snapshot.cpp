#include "metrics/snapshot.h"

namespace torchpace::metrics {

MeterTotals totals_of(const Meter& meter) {
  const auto last = meter.last_update > 0 ? std::optional(meter.last) : std::nullopt;
  const auto first = meter.first_nonfinite ? std::optional(*meter.first_nonfinite) : std::nullopt;
  return {meter.stats, last, meter.nonfinite_sum, first};
}

void restore(Registry& registry, Meter& meter, const MeterTotals& totals) {
  registry.reset(meter);
  meter.stats = totals.stats;
  meter.last = totals.last.value_or(0);
  meter.last_update = meter.updates = totals.last ? 1 : 0;
  meter.nonfinite_sum = totals.nonfinite_sum;
  if (totals.first_nonfinite)
    meter.first_nonfinite = std::make_shared<int64_t>(*totals.first_nonfinite);
}

Snapshot snapshot_of(const Registry& registry) {
  const Names& names = registry.names;
  const int64_t step = registry.current_step();
  Snapshot copy{registry.steps, registry.index, registry.clock.step_ms, {}, {},
                names.counts,   registry.notes};
  const auto in_steps = [&](const Durations& durations) {
    return durations.share.before(step) +
           durations.sampled_share.before(step) * registry.clock.sampling_factor();
  };
  for (const auto& [name, timer] : names.timers) {
    copy.timers.emplace_back(name, TimerTotals{timer.host.stats, timer.device.stats,
                                               in_steps(timer.host), in_steps(timer.device)});
  }
  for (const auto& [name, meter] : names.meters) copy.meters.emplace_back(name, totals_of(*meter));
  std::ranges::sort(copy.timers, {}, [&](auto& each) { return names.timers.at(each.first).order; });
  std::ranges::sort(copy.meters, {},
                    [&](auto& each) { return names.meters.at(each.first)->order; });
  return copy;
}

void restore(Registry& registry, const Snapshot& snapshot) {
  registry.steps = snapshot.steps;
  registry.index = snapshot.index;
  registry.clock.step_ms = snapshot.step_ms;
  for (const auto& [name, totals] : snapshot.timers) {
    Timer& timer = registry.names.timer(nullptr, name);
    timer.host.stats.merge(totals.host);
    timer.device.stats.merge(totals.device);
    timer.host.share = StepShare(totals.host_in_steps);
    timer.device.share = StepShare(totals.device_in_steps);
  }
  for (const auto& [name, totals] : snapshot.meters)
    restore(registry, *registry.names.meter(name), totals);
  for (const auto& [name, totals] : snapshot.counts) {
    if (Count* count = registry.names.count(name))
      *count = {count->column, totals.sum, totals.nonfinite};
  }
}

std::vector<RecentStep> recent_steps(Registry& registry, size_t most) {
  registry.collect();
  const Recent steps = registry.clock.recent;
  registry.collect();  // the spans of a step that finished during the first pass
  const Recent& spans = registry.recent_spans;
  std::vector<RecentStep> found;
  for (size_t i = steps.size() - std::min(most, steps.size()); i < steps.size(); ++i) {
    const bool has_all_its_spans = !spans.is_full() || steps[i].step > spans[0].step;
    if (has_all_its_spans) found.push_back({steps[i]});
  }
  for (size_t i = 0; i < spans.size(); ++i) {
    const Interval& span = spans[i];
    const auto step =
        std::ranges::lower_bound(found, span.step, {}, [](auto& each) { return each.whole.step; });
    if (step == found.end() || step->whole.step != span.step) continue;
    const bool shares_stream =
        span.end.device == Moment::kNever || step->whole.stream == span.stream;
    if (shares_stream && step->whole.task == span.task)
      step->spans.emplace_back(span.timer->name(), span);
  }
  return found;
}

}  // namespace torchpace::metrics
