// Devices, contexts and errors, with the few driver calls that PyTorch and torchpace make.
#include <dlfcn.h>

#include <cstring>
#include <utility>

#include "model.h"

using sim::machine;
using sim::thread_state;

SIM_API cudaError_t cudaGetDeviceCount(int* count) {
  SIM_ENTER(kNothing);
  *count = sim::kDevices;
  return cudaSuccess;
}

SIM_API cudaError_t cudaGetDevice(int* device) {
  SIM_ENTER(kNothing);
  *device = sim::current_device();
  return cudaSuccess;
}

SIM_API cudaError_t cudaSetDevice(int device) {
  SIM_ENTER(kNothing);
  if (device < 0 || device >= sim::kDevices) return sim::fail(cudaErrorInvalidDevice);
  machine().context[thread_state().device = device] = true;
  return cudaSuccess;
}

SIM_API cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int) {
  *p = {};
  std::strcpy(p->name, "Simulated GPU");
  p->major = 9;
  p->totalGlobalMem = sim::kDeviceMemory;
  p->multiProcessorCount = 100;
  p->warpSize = 32;
  [](auto* q) {  // the field is gone in CUDA 13
    if constexpr (requires { q->clockRate; }) q->clockRate = 1'000'000;
  }(p);
  p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024;
  p->maxThreadsDim[2] = 64;
  p->maxThreadsPerMultiProcessor = 2048;
  p->maxBlocksPerMultiProcessor = 32;
  p->maxGridSize[0] = INT32_MAX;
  p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  p->sharedMemPerBlock = p->sharedMemPerBlockOptin = p->sharedMemPerMultiprocessor = 49152;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536;
  p->unifiedAddressing = 1;
  return cudaSuccess;
}

SIM_API cudaError_t cudaGetDeviceProperties_v2(cudaDeviceProp* p, int device) {
  return cudaGetDeviceProperties(p, device);
}

SIM_API cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrMaxGridDimX ? INT32_MAX : 1024;
  if (attribute == cudaDevAttrClockRate) *value = 1'000'000;  // kHz: a cycle is a nanosecond
  return cudaSuccess;
}

SIM_API cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  SIM_ENTER(kContext);
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

SIM_API cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}

SIM_API cudaError_t cudaDriverGetVersion(int* version) {
  *version = 13000;
  return cudaSuccess;
}

SIM_API cudaError_t cudaGetLastError() {
  return std::exchange(thread_state().last_error, machine().sticky);
}

SIM_API cudaError_t cudaPeekAtLastError() { return thread_state().last_error; }

namespace {

int not_supported() { return cudaErrorNotSupported; }

cudaError_t find_entry_point(const char* name, void** function, int* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (*function == nullptr) *function = reinterpret_cast<void*>(&not_supported);
  if (status != nullptr) *status = 0;
  return cudaSuccess;
}

}  // namespace

SIM_API cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                                     unsigned long long, int* status) {
  return find_entry_point(name, function, status);
}

SIM_API cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long,
                                            int* status) {
  return find_entry_point(name, function, status);
}

// Driver calls share the runtime's error numbers. A context's handle is its device plus one.

SIM_API int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  std::lock_guard lock(machine().mutex);
  if (!machine().started || machine().forked) return cudaErrorInitializationError;
  if (device < 0 || device >= sim::kDevices) return cudaErrorInvalidDevice;
  *flags = 0;
  *active = machine().context[device];
  return 0;
}

SIM_API int cuDevicePrimaryCtxRetain(intptr_t* context, int device) {
  SIM_ENTER(kNothing);
  machine().context.at(device) = true;
  *context = device + 1;
  return 0;
}

SIM_API int cuCtxGetCurrent(intptr_t* context) {
  *context = thread_state().device + 1;
  return 0;
}

SIM_API int cuCtxSetCurrent(intptr_t context) {
  thread_state().device = static_cast<int>(context - 1);
  return 0;
}

SIM_API int cuCtxPushCurrent_v2(intptr_t context) {
  SIM_ENTER(kNothing);
  thread_state().pushed.push_back(thread_state().device);
  return cuCtxSetCurrent(context);
}

SIM_API int cuCtxPopCurrent_v2(intptr_t* context) {
  if (thread_state().pushed.empty()) return cudaErrorDeviceUninitialized;
  if (context != nullptr) cuCtxGetCurrent(context);
  thread_state().device = thread_state().pushed.back();
  thread_state().pushed.pop_back();
  return 0;
}
