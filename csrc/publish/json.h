// Values as JSON text, whatever the locale.
#pragma once

#include <array>
#include <charconv>
#include <string>

namespace torchpace::publish {

inline std::string decimal(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

inline std::string escaped(char32_t code) {
  if (code > 0xFFFF) return escaped(0xD7C0 + (code >> 10)) + escaped(0xDC00 + (code & 0x3FF));
  if (code >= ' ' && code < 0x7F && code != '"' && code != '\\') return {static_cast<char>(code)};
  std::string text = "\\u";
  for (int shift = 12; shift >= 0; shift -= 4) text += "0123456789abcdef"[code >> shift & 15];
  return text;
}

inline std::string quoted(const std::u32string& text) {
  std::string result = "\"";
  for (const char32_t code : text) result += escaped(code);
  return result + '"';
}

inline std::string quoted(const std::string& utf8) {
  std::string result = "\"";
  for (const char byte : utf8) {
    const auto code = static_cast<unsigned char>(byte);
    result += code < 0x80 ? escaped(code) : std::string{byte};
  }
  return result + '"';
}

}  // namespace torchpace::publish
