// What a registry keeps for each name.
#pragma once

#include <string_view>
#include <unordered_map>

#include "metrics/stats.h"
#include "metrics/windows.h"

namespace torchpace::metrics {

struct NameHash {
  using is_transparent = void;
  size_t operator()(std::string_view name) const { return std::hash<std::string_view>{}(name); }
};

template <typename Value>
using ByName = std::unordered_map<std::string, Value, NameHash, std::equal_to<>>;

// Time spent inside steps that have ended. Spans after the last step are not part of any.
class StepShare {
 public:
  static constexpr int64_t kNoStep = -1;

  StepShare() = default;
  explicit StepShare(double ms) : ended_(ms) {}
  void add(int64_t step, double ms) {
    if (step == kNoStep) return;
    if (step > step_) {
      ended_ += latest_;
      latest_ = 0;
      step_ = step;
    }
    (step == step_ ? latest_ : ended_) += ms;
  }
  void forget(int64_t step) { *this = StepShare(before(step)); }
  double before(int64_t step) const { return ended_ + (step_ < step ? latest_ : 0); }

 private:
  double ended_ = 0;
  double latest_ = 0;
  int64_t step_ = 0;
};

struct Durations {
  Column column;
  Stats stats;
  StepShare share;
  StepShare sampled_share;  // see Note [Sampled spans]
};

struct Timer {
  static constexpr size_t kNoSlot = ~size_t{0};

  Durations host;
  Durations device;
  ByName<Timer*> children;  // a cache: the registry owns every timer, by its joined name
  size_t depth = 0;
  size_t slot = kNoSlot;  // in a step's parts
  int64_t order = 0;

  const std::string& name() const { return host.column.name; }
};

// A step's index, as sinks are told. It may change when that step ends.
using StepNumber = std::shared_ptr<int64_t>;

struct Meter {
  Column column;
  Stats stats;
  double nonfinite_sum = 0;  // what plain arithmetic would have added to the sum
  double last = 0;
  int64_t last_update = 0;  // which update `last` came from; values can land out of order
  int64_t updates = 0;
  StepNumber first_nonfinite;
  int64_t order = 0;
};

struct Count {
  Column column;
  double sum = 0;
  int64_t nonfinite = 0;
};

}  // namespace torchpace::metrics
