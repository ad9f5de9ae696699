#pragma once

#include <cstdint>
#include <ctime>

namespace torchpace {

using Ns = int64_t;

// The clock of Python's time.perf_counter_ns().
inline Ns now() noexcept {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

// This thread's CPU time.
inline Ns time_running() noexcept {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

inline double to_ms(Ns time) noexcept { return static_cast<double>(time) * 1e-6; }
inline Ns to_ns(double ms) noexcept { return static_cast<Ns>(ms * 1e6); }

}  // namespace torchpace
