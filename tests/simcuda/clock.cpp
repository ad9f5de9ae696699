// The clock, which a test can move days ahead for the simulator and the watched module alone.
#include <dlfcn.h>
#include <link.h>

#include <atomic>
#include <cstring>
#include <ctime>

#include "model.h"

namespace {

std::atomic<sim::Ns> skipped{0};
std::atomic<uintptr_t> watched_begin{0};
std::atomic<uintptr_t> watched_end{0};

int real_clock(clockid_t id, timespec* time) {
  static auto* real = reinterpret_cast<decltype(&real_clock)>(dlsym(RTLD_NEXT, "clock_gettime"));
  return real(id, time);
}

int find_code(dl_phdr_info* info, size_t, void* name) {
  if (std::strstr(info->dlpi_name, static_cast<const char*>(name)) == nullptr) return 0;
  for (int i = 0; i < info->dlpi_phnum; ++i) {
    const auto& header = info->dlpi_phdr[i];
    if (header.p_type != PT_LOAD || (header.p_flags & PF_X) == 0) continue;
    watched_begin = info->dlpi_addr + header.p_vaddr;
    watched_end = watched_begin + header.p_memsz;
  }
  return 1;
}

}  // namespace

sim::Ns sim::now() {
  timespec time{};
  real_clock(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec + skipped.load(std::memory_order_relaxed);
}

bool sim::is_watched(const void* address) {
  const auto at = reinterpret_cast<uintptr_t>(address);
  return at >= watched_begin && at < watched_end;
}

SIM_API int clock_gettime(clockid_t id, timespec* time) noexcept {
  if (skipped.load(std::memory_order_relaxed) == 0 || id != CLOCK_MONOTONIC ||
      !sim::is_watched(__builtin_return_address(0))) {
    return real_clock(id, time);
  }
  const sim::Ns now = sim::now();
  *time = {now / 1'000'000'000, now % 1'000'000'000};
  return 0;
}

SIM_API int simcuda_watch(const char* module) {
  return dl_iterate_phdr(find_code, const_cast<char*>(module));
}

SIM_API void simcuda_skip(double seconds) { skipped += static_cast<sim::Ns>(seconds * 1e9); }
