#include "metrics/stats.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <stdexcept>
#include <tuple>
#include <utility>

namespace torchpace::metrics {

double Histogram::middle_of(int32_t key) {
  if (std::abs(key) < 64) return 0;
  const auto bits = static_cast<uint64_t>(std::abs(key) - 64) << 46 | uint64_t{1} << 45;
  return std::copysign(std::bit_cast<double>(bits), key);
}

void Histogram::turn_to(int32_t number) {
  auto page = std::ranges::lower_bound(pages_, number, {}, &Page::number);
  if (page == pages_.end() || page->number != number) page = pages_.insert(page, {number, {}});
  last_ = static_cast<size_t>(page - pages_.begin());
}

Stats Stats::restored(double count, double sum, double min, double max, int64_t nonfinite,
                      const std::vector<int32_t>& keys, const std::vector<double>& weights) {
  const bool valid =
      keys.size() == weights.size() && count >= 0 && nonfinite >= 0 && (count == 0 || min <= max) &&
      std::ranges::all_of(keys, [](int64_t key) { return std::abs(key) <= Histogram::kMaxKey; });
  if (!valid) throw std::invalid_argument("inconsistent statistics");
  Stats stats{.count = count, .sum = sum, .nonfinite = nonfinite};
  if (count > 0) std::tie(stats.min, stats.max) = std::pair(min, max);
  for (size_t i = 0; i < keys.size(); ++i) stats.histogram.add(keys[i], weights[i]);
  return stats;
}

// Numbers, each followed by a space: the five fields, and for each bucket the rise of its key and
// its weight.
std::string Stats::packed() const {
  std::string text;
  const auto add = [&](auto number) {
    std::array<char, 32> digits{};
    text.append(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr) += ' ';
  };
  for (const double field : {count, sum, min, max}) add(field);
  add(nonfinite);
  int32_t last = 0;
  histogram.for_each([&](int32_t key, double weight) {
    add(key - std::exchange(last, key));
    add(weight);
  });
  return text;
}

Stats Stats::unpacked(std::string_view text) {
  const auto take = [&](auto& number) {
    const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
    if (error != std::errc() || end == text.end()) throw std::invalid_argument("cut statistics");
    text = {end + 1, text.end()};
  };
  Stats head;
  for (double* field : {&head.count, &head.sum, &head.min, &head.max}) take(*field);
  take(head.nonfinite);
  Stats stats = restored(head.count, head.sum, head.min, head.max, head.nonfinite, {}, {});
  for (int64_t key = 0; !text.empty();) {
    int32_t rise = 0;
    double weight = 0;
    take(rise);
    take(weight);
    key += rise;
    if (std::abs(key) > Histogram::kMaxKey) throw std::invalid_argument("inconsistent statistics");
    stats.histogram.add(static_cast<int32_t>(key), weight);
  }
  return stats;
}

void Stats::merge(const Stats& other) {
  count += other.count;
  sum += other.sum;
  min = std::min(min, other.min);
  max = std::max(max, other.max);
  nonfinite += other.nonfinite;
  other.histogram.for_each([&](int32_t key, double weight) { histogram.add(key, weight); });
}

double Stats::percentile(double percent) const {
  if (!(count > 0) || !(min <= max)) return std::numeric_limits<double>::quiet_NaN();
  if (percent <= 0) return min;
  if (percent >= 100) return max;
  const double wanted = count * percent / 100 * (1 - 1e-12);
  double seen = 0;
  std::optional<double> found;
  histogram.for_each([&](int32_t key, double weight) {
    seen += weight;
    if (!found && seen >= wanted) found = Histogram::middle_of(key);
  });
  return std::clamp(found.value_or(max), min, max);
}

}  // namespace torchpace::metrics
