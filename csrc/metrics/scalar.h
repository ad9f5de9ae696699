#pragma once

#include <memory>
#include <optional>

#include "device/readback.h"

namespace torchpace::metrics {

// A number that is known, or on its way from a device.
class Scalar {
 public:
  using Decode = double (*)(const void*);

  Scalar() = default;
  explicit Scalar(double value) : value_(value) {}
  Scalar(device::Readback readback, Decode decode)
      : readback_(std::make_unique<device::Readback>(std::move(readback))), decode_(decode) {}

  bool in_flight() const { return readback_ != nullptr; }
  device::Stream stream() const { return readback_->stream(); }
  double value() const { return value_; }

  // Takes the value if it has landed. Never blocks; throws device::Error.
  bool poll() {
    if (!in_flight()) return true;
    const device::QueryScope scope(stream().device);
    const void* bytes = readback_->poll();
    if (bytes == nullptr) return false;
    value_ = decode_(bytes);
    readback_ = nullptr;
    return true;
  }

 private:
  double value_ = 0;
  std::unique_ptr<device::Readback> readback_;
  Decode decode_ = nullptr;
};

}  // namespace torchpace::metrics
