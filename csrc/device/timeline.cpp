#include "device/timeline.h"

#include <algorithm>
#include <array>

namespace torchpace::device {
namespace {

constexpr Ns kLifetime = 1'000'000'000;
constexpr double kMaxDrift = 600e-6;  // two crystals, and NTP slewing the host's clock

struct Timeline {
  std::optional<Stream> stream;
  std::shared_ptr<Anchor> anchor;
  Ns expires = 0;
};

}  // namespace

const std::shared_ptr<Anchor>& Anchor::current(int device, Ns time) {
  static auto* timelines = new std::array<Timeline, kMaxDevices>;
  Timeline& timeline = (*timelines)[device];
  if (time >= timeline.expires) {
    if (!timeline.stream) timeline.stream = create_stream(device);
    auto anchor = std::make_shared<Anchor>();
    anchor->time_ = now();
    anchor->event_ = Event(*timeline.stream, Timing::kOn);
    if (timeline.anchor) timeline.anchor->previous_ = nullptr;
    anchor->previous_ = std::exchange(timeline.anchor, anchor);
    timeline.expires = time + kLifetime;
  }
  return timeline.anchor;
}

std::optional<Ns> Anchor::place(const Event& event, Ns recorded) {
  const auto ms = event.ms_since(event_);
  if (!ms) return std::nullopt;
  if (const auto previous = std::exchange(previous_, nullptr)) {
    if (const auto gap = event_.ms_since(previous->event_)) {
      time_ = std::max(time_, previous->time_ + to_ns(*gap * (1 - kMaxDrift)));
    }
  }
  time_ = std::max(time_, recorded - to_ns(*ms));
  return time_ + to_ns(*ms);
}

}  // namespace torchpace::device
