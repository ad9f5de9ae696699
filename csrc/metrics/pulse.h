// Where a registry's training thread has got to, for a reader that has no GIL.
#pragma once

#include <algorithm>
#include <mutex>
#include <string>
#include <utility>

#include "clock.h"
#include "frames/stack.h"

namespace torchpace::metrics {

// Each member may be called on any thread, but none in a forked child.
class Pulse {
 public:
  struct Reading {
    int64_t index = 0;
    int64_t steps_seen = 0;
    double step_ms = 0;      // of the latest steps on the host, less pauses
    Ns moved = now();        // when a timer last began or ended, or a step did
    Ns longest_silence = 0;  // between two of those, after the first step and outside pauses
    std::string timer;
    std::string pause;
    frames::Thread thread = frames::Thread::current();
  };

  void show(std::string_view timer, std::string_view pause) {
    const std::scoped_lock lock(mutex_);
    move();
    reading_.timer = timer;
    reading_.pause = pause;
  }

  void number(int64_t index) {
    const std::scoped_lock lock(mutex_);
    reading_.index = index;
  }

  void step(int64_t index) {
    const std::scoped_lock lock(mutex_);
    move();
    if (const int64_t weight = std::min(reading_.steps_seen++, kLatestSteps); weight > 0) {
      reading_.step_ms += (to_ms(in_step_) - reading_.step_ms) / static_cast<double>(weight);
    }
    in_step_ = 0;
    reading_.index = index;
    reading_.thread = frames::Thread::current();
  }

  Reading read() const {
    const std::scoped_lock lock(mutex_);
    return reading_;
  }

 private:
  static constexpr int64_t kLatestSteps = 16;

  void move() {
    const Ns time = now();
    const Ns silence = time - std::exchange(reading_.moved, time);
    if (!reading_.pause.empty() || reading_.steps_seen == 0) return;
    in_step_ += silence;
    reading_.longest_silence = std::max(reading_.longest_silence, silence);
  }

  mutable std::mutex mutex_;
  Reading reading_;
  Ns in_step_ = 0;
};

}  // namespace torchpace::metrics
