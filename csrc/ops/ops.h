// What the rest of the code takes from LibTorch.
#pragma once

#include <span>
#include <vector>

#include "prefetch/transfer.h"

namespace torchpace::ops {

struct Dtype {
  const char* name;  // in the module torch
  size_t size;
  double (*decode)(const void*);
};

// The commonest first.
std::span<const Dtype> real_dtypes();

// Note [Mailboxes]
// The stable ABI takes tensors from Python only through ops, and ops return only plain values.
// So an op leaves its result in a thread-local mailbox, and the binding that called it collects.
// This is the result of torchpace::plan_copies(Tensor[], int device) -> Tensor[].
std::vector<prefetch::Copy> collect_copies();

}  // namespace torchpace::ops
