#include "shards/checksum.h"

#include <doctest/doctest.h>
#include <zlib.h>

#include <random>
#include <string>

TEST_CASE("a checksum is zlib's, at every length and alignment") {
  std::mt19937 rng(0);
  std::string bytes(700, '\0');
  for (char& byte : bytes) byte = static_cast<char>(rng());
  for (size_t size = 0; size < 600; ++size) {
    const std::string_view part = std::string_view(bytes).substr(size % 17, size);
    const auto expected = crc32_z(0, reinterpret_cast<const Bytef*>(part.data()), size);
    REQUIRE(torchpace::shards::checksum(part) == expected);
  }
}
