// zlib takes longer over a checksum than the kernel takes to read the bytes. Carry-less products
// first fold them to 64 bytes with the same remainder, ten times as fast, and zlib does the rest.
#include "shards/checksum.h"

#include <zlib.h>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace torchpace::shards {
namespace {

uint32_t by_zlib(uint32_t so_far, const void* bytes, size_t size) {
  return static_cast<uint32_t>(crc32_z(so_far, static_cast<const Bytef*>(bytes), size));
}

#if defined(__x86_64__)
constexpr size_t kLanes = 4, kStride = kLanes * sizeof(__m128i);

// x to that power, modulo the polynomial. The bits are in reverse, so a product lacks one shift.
constexpr int64_t factor(size_t power) {
  uint32_t value = 1U << 31;
  for (size_t i = 0; i < power; ++i) value = value >> 1 ^ (value % 2 * 0xEDB88320);
  return int64_t{value} << 1;
}

[[gnu::target("pclmul")]] uint32_t by_folding(std::string_view bytes) {
  constexpr int64_t kLow = factor(8 * kStride + 32), kHigh = factor(8 * kStride - 32);
  const __m128i factors = _mm_set_epi64x(kHigh, kLow);
  const auto load = [&](size_t lane) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes.data()) + lane);
  };
  __m128i lanes[kLanes] = {load(0) ^ _mm_cvtsi32_si128(-1), load(1), load(2), load(3)};
  for (bytes.remove_prefix(kStride); bytes.size() >= kStride; bytes.remove_prefix(kStride)) {
#pragma GCC unroll 4
    for (size_t i = 0; i < kLanes; ++i) {
      lanes[i] = _mm_clmulepi64_si128(lanes[i], factors, 0x00) ^
                 _mm_clmulepi64_si128(lanes[i], factors, 0x11) ^ load(i);
    }
  }
  return by_zlib(by_zlib(UINT32_MAX, lanes, kStride), bytes.data(), bytes.size());
}
#endif

}  // namespace

uint32_t checksum(std::string_view bytes) {
#if defined(__x86_64__)
  if (bytes.size() >= kStride && __builtin_cpu_supports("pclmul")) return by_folding(bytes);
#endif
  return by_zlib(0, bytes.data(), bytes.size());
}

}  // namespace torchpace::shards
