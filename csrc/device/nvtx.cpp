#include "device/nvtx.h"

#include <nvtx3/nvToolsExt.h>

namespace torchpace::device {
namespace {

nvtxDomainHandle_t domain() {
  static auto* const handle = nvtxDomainCreateA("torchpace");
  return handle;
}

}  // namespace

uint64_t start_range(const char* name) noexcept {
  nvtxEventAttributes_t attributes{};
  attributes.version = NVTX_VERSION;
  attributes.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
  attributes.message.ascii = name;
  return nvtxDomainRangeStartEx(domain(), &attributes);
}

void end_range(uint64_t range) noexcept { nvtxDomainRangeEnd(domain(), range); }

}  // namespace torchpace::device
