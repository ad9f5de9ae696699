#pragma once

#include "device/event.h"
#include "device/pinned.h"

namespace torchpace::device {

// Up to eight bytes on their way from the device, as they are at this point in a stream.
class Readback {
 public:
  // Needs a DeviceScope, and a stream that is not capturing.
  Readback(const void* source, size_t bytes, Stream stream);
  Readback(Readback&&) = default;
  Readback& operator=(Readback&&) = delete;
  // A slot whose copy may still land is set aside until it has.
  ~Readback();

  Stream stream() const { return stream_; }
  // The bytes, or null while they are in flight. Never blocks. Needs a QueryScope.
  const void* poll();

 private:
  Stream stream_;
  PinnedBlock slot_;
  Event copied_;  // empty once the bytes have landed
};

}  // namespace torchpace::device
