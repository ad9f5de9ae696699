#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

namespace torchpace::metrics {

// Weights by value, in 64 buckets for each power of two, so that a bucket's middle is within 0.8%
// of anything in it. Memory depends on the range of the values, never on their number.
class Histogram {
 public:
  // Keys sort as their values do. They are part of the stored format.
  static constexpr int32_t kMaxKey = 2048 * 64 - 1;

  static int32_t key_of(double value) {
    if (value == 0) return 0;
    const auto key = static_cast<int32_t>(std::bit_cast<uint64_t>(std::abs(value)) >> 46) + 64;
    return value < 0 ? -key : key;
  }
  static double middle_of(int32_t key);

  void add(int32_t key, double weight) {
    if (last_ >= pages_.size() || pages_[last_].number != key >> 6) turn_to(key >> 6);
    pages_[last_].weights[key & 63] += weight;
  }

  // Calls visit(key, weight) for the buckets in use, in ascending order.
  template <typename Visit>
  void for_each(Visit visit) const {
    for (const Page& page : pages_) {
      for (int32_t i = 0; i < 64; ++i) {
        if (page.weights[i] > 0) visit(page.number * 64 + i, page.weights[i]);
      }
    }
  }

 private:
  struct Page {
    int32_t number;
    std::array<double, 64> weights;
  };
  void turn_to(int32_t number);

  std::vector<Page> pages_;
  size_t last_ = 0;
};

// Weighted statistics. NaN and inf are counted apart, and enter nothing else.
struct Stats {
  double count = 0;  // the total weight
  double sum = 0;
  double min = std::numeric_limits<double>::infinity();
  double max = -std::numeric_limits<double>::infinity();
  int64_t nonfinite = 0;
  Histogram histogram;

  // From the stored form. Throws std::invalid_argument where the parts disagree.
  static Stats restored(double count, double sum, double min, double max, int64_t nonfinite,
                        const std::vector<int32_t>& keys, const std::vector<double>& weights);

  // A shorter and quicker stored form, in ASCII. `unpacked` throws as `restored` does.
  std::string packed() const;
  static Stats unpacked(std::string_view text);

  static bool accepts(double value, double weight) {
    return std::isfinite(value * weight) && weight >= 0;
  }

  void add(double value, double weight = 1) {
    if (!accepts(value, weight)) {
      ++nonfinite;
    } else if (weight > 0) {
      count += weight;
      sum += value * weight;
      min = value < min ? value : min;
      max = value > max ? value : max;
      histogram.add(Histogram::key_of(value), weight);
    }
  }

  double mean() const { return count > 0 ? sum / count : NAN; }
  void merge(const Stats& other);
  // The smallest value with at least `percent` of the weight at or below it. NaN when empty.
  double percentile(double percent) const;
};

}  // namespace torchpace::metrics
