// Places timed events on the host's clock, without a sync. Callers serialize.
//
// Note [Anchors]
// An event on a stream that nothing else uses finishes almost at once, so the host time of its
// record is about its true time. Others are measured from that anchor. It is renewed every second,
// because elapsed time is a float32 and the two clocks drift. An anchor can be late where streams
// share a hardware queue; its time is therefore kept as a lower bound, and raised by the anchor
// before it and by the fact that no event finishes before it is recorded.
#pragma once

#include <memory>

#include "clock.h"
#include "device/event.h"

namespace torchpace::device {

class Anchor {
 public:
  // The anchor for events recorded at host time `time`. Needs a DeviceScope.
  static const std::shared_ptr<Anchor>& current(int device, Ns time);

  // When `event`, recorded at host time `recorded`, finished. Needs a QueryScope.
  std::optional<Ns> place(const Event& event, Ns recorded);

 private:
  Event event_;
  Ns time_ = 0;
  std::shared_ptr<Anchor> previous_;
};

}  // namespace torchpace::device
