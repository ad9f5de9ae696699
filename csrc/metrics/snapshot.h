// Copies of what a registry holds. Making Python objects can let other threads in, so the bindings
// take one of these first.
#pragma once

#include "metrics/registry.h"

namespace torchpace::metrics {

struct TimerTotals {
  Stats host, device;
  double host_in_steps = 0, device_in_steps = 0;
};

struct MeterTotals {
  Stats stats;
  std::optional<double> last;
  double nonfinite_sum = 0;
  std::optional<int64_t> first_nonfinite;
};

// Timers and meters are in the order of their first use.
struct Snapshot {
  int64_t steps = 0, index = 0;
  Stats step_ms;
  std::vector<std::pair<std::string, TimerTotals>> timers;
  std::vector<std::pair<std::string, MeterTotals>> meters;
  ByName<Count> counts;
  Notes notes;
};

MeterTotals totals_of(const Meter& meter);
void restore(Registry& registry, Meter& meter, const MeterTotals& totals);

Snapshot snapshot_of(const Registry& registry);
// Fills a registry that has just been reset. The notes are left out.
void restore(Registry& registry, const Snapshot& snapshot);

struct RecentStep {
  Interval whole;
  std::vector<std::pair<std::string, Interval>> spans;  // of the step's own task and stream
};

// The latest finished steps, oldest first.
std::vector<RecentStep> recent_steps(Registry& registry, size_t most);

}  // namespace torchpace::metrics
