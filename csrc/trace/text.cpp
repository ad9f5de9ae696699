#include "trace/text.h"

#include <algorithm>
#include <bit>
#include <cctype>
#include <cstdlib>
#include <cstring>
#include <string_view>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace torchpace::trace {
namespace {

const char* find_portably(const char* p) {
  constexpr uint64_t kOnes = 0x0101010101010101;
  for (;; p += 8) {
    uint64_t word = 0;
    std::memcpy(&word, p, 8);
    const uint64_t low =
        (word - kOnes * ' ') | ((word ^ kOnes * '"') - kOnes) | ((word ^ kOnes * '\\') - kOnes);
    if (((low | word) & kOnes * 0x80) != 0) break;
  }
  while (*p != '"' && *p != '\\' && static_cast<signed char>(*p) >= ' ') ++p;
  return p;
}

#if defined(__x86_64__)
__attribute__((target("avx2"))) const char* find_with_avx2(const char* p) {
  for (;; p += 32) {
    const __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(p));
    const __m256i marks = _mm256_or_si256(_mm256_cmpeq_epi8(bytes, _mm256_set1_epi8('"')),
                                          _mm256_cmpeq_epi8(bytes, _mm256_set1_epi8('\\')));
    const __m256i outside = _mm256_cmpgt_epi8(_mm256_set1_epi8(' '), bytes);
    const auto mask = static_cast<unsigned>(_mm256_movemask_epi8(_mm256_or_si256(marks, outside)));
    if (mask != 0) return p + std::countr_zero(mask);
  }
}
#endif

bool wants_vectors() {
  const char* setting = std::getenv("TORCHPACE_SIMD");  // NOLINT(concurrency-mt-unsafe): at load
  return setting == nullptr || std::string_view(setting) != "0";
}

decltype(&find_portably) choose() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (wants_vectors() && __builtin_cpu_supports("avx2")) return find_with_avx2;
#endif
  return find_portably;
}

}  // namespace

const bool kUsesVectors = wants_vectors();
const char* (*const find_special_far)(const char*) = choose();

size_t escape_length(const char* p) {
  if (p[1] == 'u') {
    return std::all_of(p + 2, p + 6, [](unsigned char c) { return std::isxdigit(c) != 0; }) ? 6 : 0;
  }
  return std::string_view("\"\\/bfnrt").find(p[1]) != std::string_view::npos ? 2 : 0;
}

size_t utf8_length(const char* p) {
  const auto* bytes = reinterpret_cast<const unsigned char*>(p);
  const unsigned lead = bytes[0];
  if (lead < 0xC2 || lead > 0xF4) return 0;
  // These bounds rule out overlong forms, surrogates, and what lies past U+10FFFF.
  const unsigned least = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  const unsigned most = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  if (bytes[1] < least || bytes[1] > most) return 0;
  const size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  for (size_t i = 2; i < length; ++i) {
    if ((bytes[i] & 0xC0) != 0x80) return 0;
  }
  return length;
}

}  // namespace torchpace::trace
