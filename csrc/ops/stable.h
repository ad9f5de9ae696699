// The one place that includes LibTorch's stable ABI, and what papers over its gaps.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <stdexcept>
#include <string>

namespace torchpace::ops {

using torch::stable::Tensor;

// Before torch 2.13 the C calls give a code and no message; torch logs the cause itself.
inline void check(AOTITorchError error, const char* what) {
  if (error != AOTI_TORCH_SUCCESS) throw std::runtime_error(std::string(what) + " failed");
}

// Read as a plain number, because the C++ wrapper throws on values newer than our target version.
inline int32_t dtype_of(const Tensor& tensor) {
  int32_t dtype = 0;
  check(aoti_torch_get_dtype(tensor.get(), &dtype), "reading a tensor's dtype");
  return dtype;
}

// The same memory under a tensor that Python has never seen. Dropping a tensor that has a Python
// object takes the GIL; dropping this one does not.
inline Tensor alias_of(const Tensor& tensor) {
  AtenTensorHandle alias = nullptr;
  check(aoti_torch__reinterpret_tensor(tensor.get(), tensor.dim(), tensor.sizes().data(),
                                       tensor.strides().data(), 0, &alias),
        "aliasing a tensor");
  return Tensor(alias);
}

}  // namespace torchpace::ops
