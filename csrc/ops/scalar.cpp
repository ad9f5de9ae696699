// torchpace::read_scalar: a one-element tensor's value, without waiting for its device.
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Float8_e4m3fn.h>
#include <torch/headeronly/util/Float8_e4m3fnuz.h>
#include <torch/headeronly/util/Float8_e5m2.h>
#include <torch/headeronly/util/Float8_e5m2fnuz.h>
#include <torch/headeronly/util/Half.h>

#include <array>
#include <cstring>

#include "ops/ops.h"
#include "ops/stable.h"

namespace torchpace::ops {
namespace {

using Status = ScalarReading::Status;

thread_local ScalarReading mailbox;

template <typename T>
double decode(const void* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return static_cast<double>(value);
}

metrics::Scalar::Decode decoder_of(int32_t dtype) {
  namespace types = torch::headeronly;
  static const auto decoders = std::to_array<std::pair<int32_t, metrics::Scalar::Decode>>({
      {aoti_torch_dtype_float32(), decode<float>},
      {aoti_torch_dtype_int64(), decode<int64_t>},
      {aoti_torch_dtype_bfloat16(), decode<types::BFloat16>},
      {aoti_torch_dtype_float16(), decode<types::Half>},
      {aoti_torch_dtype_float64(), decode<double>},
      {aoti_torch_dtype_int32(), decode<int32_t>},
      {aoti_torch_dtype_int16(), decode<int16_t>},
      {aoti_torch_dtype_int8(), decode<int8_t>},
      {aoti_torch_dtype_bool(), decode<uint8_t>},
      {aoti_torch_dtype_uint8(), decode<uint8_t>},
      {aoti_torch_dtype_uint16(), decode<uint16_t>},
      {aoti_torch_dtype_uint32(), decode<uint32_t>},
      {aoti_torch_dtype_uint64(), decode<uint64_t>},
      {aoti_torch_dtype_float8_e4m3fn(), decode<types::Float8_e4m3fn>},
      {aoti_torch_dtype_float8_e4m3fnuz(), decode<types::Float8_e4m3fnuz>},
      {aoti_torch_dtype_float8_e5m2(), decode<types::Float8_e5m2>},
      {aoti_torch_dtype_float8_e5m2fnuz(), decode<types::Float8_e5m2fnuz>},
  });
  for (const auto& [known, decoder] : decoders) {
    if (known == dtype) return decoder;
  }
  return nullptr;
}

ScalarReading read(const Tensor& tensor) {
  const auto decoder = decoder_of(dtype_of(tensor));
  if (decoder == nullptr || !is_strided(tensor) || tensor.numel() != 1) return {};
  if (tensor.is_cpu()) return {Status::kTaken, metrics::Scalar(decoder(tensor.const_data_ptr()))};
  if (!tensor.is_cuda() || !device::is_running()) return {};
  try {
    const int index = tensor.get_device_index();
    const device::DeviceScope scope(index);
    const device::Stream stream = device::current_stream(index);
    if (device::is_capturing(stream)) return {Status::kCaptured};
    return {Status::kTaken,
            {device::Readback(tensor.const_data_ptr(), tensor.element_size(), stream), decoder}};
  } catch (const device::Error& error) {
    return {.status = Status::kFailed, .error = error.what()};
  }
}

void read_scalar(const Tensor& tensor) { mailbox = read(tensor); }

}  // namespace

ScalarReading collect_scalar() { return std::exchange(mailbox, {}); }

STABLE_TORCH_LIBRARY(torchpace, library) { library.def("read_scalar(Tensor value) -> ()"); }

STABLE_TORCH_LIBRARY_IMPL(torchpace, CompositeExplicitAutograd, library) {
  library.impl("read_scalar", TORCH_BOX(&read_scalar));
}

}  // namespace torchpace::ops
