#pragma once

#include <cstdint>
#include <string_view>

namespace torchpace::shards {

// zlib's CRC-32.
uint32_t checksum(std::string_view bytes);

}  // namespace torchpace::shards
