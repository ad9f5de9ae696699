// Byte-level pieces of JSON. Each may read up to kPadding bytes past the NUL that ends a buffer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace torchpace::trace {

constexpr size_t kPadding = 64;

// False under TORCHPACE_SIMD=0.
extern const bool kUsesVectors;

// The first quote, backslash, control character or non-ASCII byte.
[[gnu::always_inline]] inline const char* find_special(const char* p) {
#if defined(__SSE2__)
  for (; kUsesVectors; p += 16) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(p));
    const __m128i marks = _mm_or_si128(_mm_cmpeq_epi8(bytes, _mm_set1_epi8('"')),
                                       _mm_cmpeq_epi8(bytes, _mm_set1_epi8('\\')));
    const int mask =
        _mm_movemask_epi8(_mm_or_si128(marks, _mm_cmplt_epi8(bytes, _mm_set1_epi8(' '))));
    if (mask != 0) return p + __builtin_ctz(static_cast<unsigned>(mask));
  }
#endif
  while (*p != '"' && *p != '\\' && static_cast<signed char>(*p) >= ' ') ++p;
  return p;
}

inline bool is_space(char c) {
  constexpr uint64_t kSpaces = 1ULL << ' ' | 1ULL << '\n' | 1ULL << '\r' | 1ULL << '\t';
  const auto byte = static_cast<unsigned char>(c);
  return byte <= ' ' && (kSpaces >> byte & 1) != 0;
}

[[gnu::always_inline]] inline const char* skip_space(const char* p) {
  while (*p == ' ') ++p;  // by far the most usual
  while (is_space(*p)) {
    for (++p; *p == ' ';) ++p;
  }
  return p;
}

inline bool is_digit(char c) { return c >= '0' && c <= '9'; }

[[gnu::always_inline]] inline const char* skip_digits(const char* p) {
  while (is_digit(*p)) ++p;
  return p;
}

// `text == word`, which in a large function the compiler would leave to a call of memcmp.
template <size_t kSize>
[[gnu::always_inline]] inline bool is(std::string_view text, const char (&word)[kSize]) {
  return text.size() == kSize - 1 && std::memcmp(text.data(), word, kSize - 1) == 0;
}

// The length of the escape or UTF-8 sequence at `p`, or zero where it is not valid.
size_t escape_length(const char* p);
size_t utf8_length(const char* p);

// From inside a string to its closing quote, or to the first byte that makes it invalid.
[[gnu::always_inline]] inline const char* skip_string_body(const char* p) {
  for (;;) {
    p = find_special(p);
    if (*p == '"') return p;
    const size_t length = *p == '\\' ? escape_length(p) : utf8_length(p);
    if (length == 0) return p;
    p += length;
  }
}

// The same for a key. Most are short words, and a guessed branch is quicker than a vector's result.
[[gnu::always_inline]] inline const char* skip_key_body(const char* p) {
#pragma GCC unroll 5
  for (int i = 0; i < 5; ++i) {
    if (p[i] == '"') return p + i;
    if (p[i] < 'a' || p[i] > 'z') break;
  }
  return skip_string_body(p);
}

// Past the number at `p`, or null where there is none.
[[gnu::always_inline]] inline const char* skip_number(const char* p) {
  if (*p == '-') ++p;
  if (!is_digit(*p)) return nullptr;
  p = *p == '0' ? p + 1 : skip_digits(p + 1);
  if (*p == '.') {
    if (!is_digit(p[1])) return nullptr;
    p = skip_digits(p + 2);
  }
  if ((*p | 0x20) != 'e') return p;
  p += p[1] == '+' || p[1] == '-' ? 2 : 1;
  return is_digit(*p) ? skip_digits(p) : nullptr;
}

}  // namespace torchpace::trace
