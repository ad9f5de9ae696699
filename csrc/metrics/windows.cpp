#include "metrics/windows.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "metrics/stats.h"

namespace torchpace::metrics {
namespace {

// Past this many, a stream that never finishes no longer holds the others' values back.
constexpr size_t kMaxWaiting = 4096;

double wall_time() {
  const auto since_epoch = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration<double>(since_epoch).count();
}

}  // namespace

void Windows::set_periods(std::vector<int64_t> periods) {
  periods_ = std::move(periods);
  if (periods_.empty()) {
    current_ = nullptr;
  } else if (!current_) {
    current_ = std::make_shared<Window>();
  }
}

void Windows::add_to(Window& window, Column& column, double value, double weight) {
  if (column.index == 0) column.index = ++columns_;
  if (window.cells.size() <= column.index) window.cells.resize(columns_ + 1);
  Cell& cell = window.cells[column.index];
  if (!cell.used) cell = {.kind = column.kind, .name = column.name, .used = true};
  if (Stats::accepts(value, weight)) {
    cell.sum += value * weight;
    cell.weight += weight;
  } else {
    ++cell.nonfinite;
  }
}

void Windows::end_step(int64_t index, int64_t steps) {
  if (!current_) return;
  current_->wall_time = wall_time();
  if (std::ranges::any_of(periods_, [&](int64_t period) { return steps % period == 0; })) {
    close(index, steps);
  }
}

void Windows::close(int64_t index, int64_t steps) {
  if (!current_) return;
  current_->index = index;
  current_->steps = steps;
  if (current_->wall_time == 0) current_->wall_time = wall_time();
  closed_.push_back(std::exchange(current_, std::make_shared<Window>()));
}

void Windows::reset() {
  if (current_) current_ = std::make_shared<Window>();
  columns_ = 0;
}

bool Windows::has_finished() const {
  return !closed_.empty() && (closed_.front().use_count() == 1 || closed_.size() > kMaxWaiting);
}

std::vector<Window> Windows::take_finished() {
  std::vector<Window> finished;
  while (has_finished()) {
    finished.push_back(std::exchange(*closed_.front(), {}));
    closed_.pop_front();
  }
  return finished;
}

}  // namespace torchpace::metrics
