#include "metrics/names.h"

#include <algorithm>

namespace torchpace::metrics {

Timer& Names::add_child(Timer& outer, std::string_view name) {
  std::string joined =
      &outer == &root_ ? std::string(name) : outer.name() + "/" + std::string(name);
  const bool overflows = outer.depth >= kMaxDepth || outer.name() == kOverflow ||
                         (timers.size() >= kMaxNames && !timers.contains(joined));
  if (overflows) {
    notes_.add(Note::kTooManyNames, joined);
    joined = kOverflow;
  }
  const auto [entry, is_new] = timers.try_emplace(joined);
  Timer& timer = entry->second;
  if (is_new) {
    timer.host.column = {Kind::kHost, joined};
    timer.device.column = {Kind::kDevice, joined};
    timer.depth = outer.depth + 1;
    timer.order = ++created_;
  }
  if (!overflows) outer.children.emplace(name, &timer);
  return timer;
}

std::shared_ptr<Meter> Names::meter(std::string_view name) {
  if (const auto found = meters.find(name); found != meters.end()) return found->second;
  auto meter = std::make_shared<Meter>(Meter{.column = {Kind::kMeter, std::string(name)}});
  if (meters.size() >= kMaxNames) {
    notes_.add(Note::kTooManyNames, name);
  } else {
    meter->order = ++created_;
    meters.emplace(name, meter);
  }
  return meter;
}

Count* Names::count(std::string_view name) {
  if (const auto found = counts.find(name); found != counts.end()) return &found->second;
  if (counts.size() >= kMaxNames) {
    notes_.add(Note::kTooManyNames, name);
    return nullptr;
  }
  return &counts.emplace(name, Count{{Kind::kCount, std::string(name)}}).first->second;
}

void Names::reset(const std::vector<Timer*>& open) {
  root_.children.clear();
  counts.clear();
  std::erase_if(timers, [&](const auto& entry) {
    return std::ranges::find(open, &entry.second) == open.end();
  });
  for (auto& [name, timer] : timers) {
    timer.children.clear();
    timer.host = {{Kind::kHost, name}};
    timer.device = {{Kind::kDevice, name}};
  }
  std::erase_if(meters, [](const auto& entry) { return entry.second.use_count() == 1; });
  for (auto& [name, meter] : meters) {
    *meter = {.column = {Kind::kMeter, name}, .order = meter->order};
  }
}

}  // namespace torchpace::metrics
