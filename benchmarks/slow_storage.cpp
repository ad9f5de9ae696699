// Models network storage for LD_PRELOAD: under the folder in SLOW_STORAGE, each open and each read
// takes 2 ms more, and all of a process's family share one link of 110 MB/s.
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdarg>
#include <cstdlib>
#include <string_view>
#include <thread>

#define EXPORT extern "C" __attribute__((visibility("default")))
#define REAL(name) static auto* real = reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kLatency{2};
constexpr double kBytesPerNs = 0.110;

std::array<std::atomic<bool>, 65536> is_slow;
auto* const link_free_at = static_cast<std::atomic<int64_t>*>(
    mmap(nullptr, 8, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));

bool is_tracked(int descriptor) { return static_cast<size_t>(descriptor) < is_slow.size(); }

ssize_t delayed(int descriptor, ssize_t size) {
  if (!is_tracked(descriptor) || !is_slow[descriptor]) return size;
  const int64_t ready = (Clock::now() + kLatency).time_since_epoch().count();
  const auto length =
      static_cast<int64_t>(static_cast<double>(std::max<ssize_t>(size, 0)) / kBytesPerNs);
  int64_t free_at = *link_free_at;
  while (!link_free_at->compare_exchange_weak(free_at, std::max(free_at, ready) + length)) {
  }
  std::this_thread::sleep_until(
      Clock::time_point(Clock::duration(std::max(free_at, ready) + length)));
  return size;
}

int opened(const char* path, int descriptor) {
  static const char* folder = std::getenv("SLOW_STORAGE");
  if (!is_tracked(descriptor)) return descriptor;
  is_slow[descriptor] = folder != nullptr && std::string_view(path).starts_with(folder);
  if (is_slow[descriptor]) std::this_thread::sleep_for(kLatency);
  return descriptor;
}

}  // namespace

#define OPEN(name)                                    \
  EXPORT int name(const char* path, int flags, ...) { \
    REAL(name);                                       \
    va_list rest;                                     \
    va_start(rest, flags);                            \
    const int mode = va_arg(rest, int);               \
    va_end(rest);                                     \
    return opened(path, real(path, flags, mode));     \
  }
#define PREAD(name)                                                      \
  EXPORT ssize_t name(int descriptor, void* to, size_t size, off_t at) { \
    REAL(name);                                                          \
    return delayed(descriptor, real(descriptor, to, size, at));          \
  }

OPEN(open)
OPEN(open64)
PREAD(pread)
PREAD(pread64)

EXPORT ssize_t read(int descriptor, void* to, size_t size) {
  REAL(read);
  return delayed(descriptor, real(descriptor, to, size));
}

EXPORT int close(int descriptor) {
  REAL(close);
  if (is_tracked(descriptor)) is_slow[descriptor] = false;
  return real(descriptor);
}
