// Note [Mailboxes]
// The stable ABI takes tensors from Python only through ops, and ops return only plain values.
// So an op leaves its result in a thread-local mailbox, and the binding that called it collects.
#pragma once

#include <string>
#include <vector>

#include "metrics/scalar.h"
#include "prefetch/transfer.h"

namespace torchpace::ops {

struct ScalarReading {
  enum class Status : uint8_t { kUnsupported, kTaken, kCaptured, kFailed };
  Status status = Status::kUnsupported;
  metrics::Scalar scalar;
  std::string error;
};

// The result of this thread's last torchpace::read_scalar(Tensor).
ScalarReading collect_scalar();

// The result of this thread's last torchpace::plan_copies(Tensor[], int device) -> Tensor[].
std::vector<prefetch::Copy> collect_copies();

}  // namespace torchpace::ops
