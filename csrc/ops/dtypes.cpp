// How to read an element of each real dtype.
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Float8_e4m3fn.h>
#include <torch/headeronly/util/Float8_e4m3fnuz.h>
#include <torch/headeronly/util/Float8_e5m2.h>
#include <torch/headeronly/util/Float8_e5m2fnuz.h>
#include <torch/headeronly/util/Half.h>

#include <array>
#include <cstring>

#include "ops/ops.h"

namespace torchpace::ops {
namespace {

namespace types = torch::headeronly;

template <typename T>
double decode(const void* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return static_cast<double>(value);
}

template <typename T>
constexpr Dtype named(const char* name) {
  return {name, sizeof(T), decode<T>};
}

constexpr std::array kRealDtypes{
    named<float>("float32"),
    named<int64_t>("int64"),
    named<types::BFloat16>("bfloat16"),
    named<types::Half>("float16"),
    named<double>("float64"),
    named<int32_t>("int32"),
    named<int16_t>("int16"),
    named<int8_t>("int8"),
    named<uint8_t>("bool"),
    named<uint8_t>("uint8"),
    named<uint16_t>("uint16"),
    named<uint32_t>("uint32"),
    named<uint64_t>("uint64"),
    named<types::Float8_e4m3fn>("float8_e4m3fn"),
    named<types::Float8_e4m3fnuz>("float8_e4m3fnuz"),
    named<types::Float8_e5m2>("float8_e5m2"),
    named<types::Float8_e5m2fnuz>("float8_e5m2fnuz"),
};

}  // namespace

std::span<const Dtype> real_dtypes() { return kRealDtypes; }

}  // namespace torchpace::ops
