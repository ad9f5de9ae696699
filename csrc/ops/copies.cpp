// torchpace::plan_copies: device tensors for a batch, and the copies that will fill them.
#include "ops/ops.h"
#include "ops/stable.h"

namespace torchpace::ops {
namespace {

thread_local std::vector<prefetch::Copy> mailbox;

// Sources are dense CPU tensors. Targets get the same strides, from the current stream's pool.
// Fewer targets than sources means that an allocation failed; Python then repeats it for the error.
std::vector<Tensor> plan_copies(const std::vector<Tensor>& sources, int64_t device) {
  mailbox.clear();
  std::vector<prefetch::Copy> copies;
  std::vector<Tensor> targets;
  for (const Tensor& source : sources) {
    AtenTensorHandle handle = nullptr;
    if (aoti_torch_empty_strided(source.dim(), source.sizes().data(), source.strides().data(),
                                 dtype_of(source), aoti_torch_device_type_cuda(),
                                 static_cast<int32_t>(device), &handle) != AOTI_TORCH_SUCCESS) {
      return targets;
    }
    const Tensor& target = targets.emplace_back(handle);
    const size_t bytes = static_cast<size_t>(source.numel()) * source.element_size();
    if (bytes == 0) continue;
    copies.push_back({static_cast<const std::byte*>(source.const_data_ptr()),
                      static_cast<std::byte*>(target.mutable_data_ptr()), bytes,
                      std::make_shared<Tensor>(alias_of(source)),
                      std::make_shared<Tensor>(alias_of(target))});
  }
  mailbox = std::move(copies);
  return targets;
}

}  // namespace

std::vector<prefetch::Copy> collect_copies() { return std::exchange(mailbox, {}); }

STABLE_TORCH_LIBRARY(torchpace, library) {
  library.def("plan_copies(Tensor[] sources, int device) -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(torchpace, CompositeExplicitAutograd, library) {
  library.impl("plan_copies", TORCH_BOX(&plan_copies));
}

}  // namespace torchpace::ops
