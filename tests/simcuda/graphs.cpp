// Graph capture. A graph is the list of what was queued, and replays in that order.
#include <utility>

#include "model.h"

using sim::Capture;
using sim::fail;
using sim::machine;
using sim::stream_of;

SIM_API cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  SIM_ENTER(kBlind);
  std::swap(*mode, sim::thread_state().mode);
  return cudaSuccess;
}

SIM_API cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  SIM_ENTER(kContext);
  static unsigned long long last_id = 0;
  if (handle == nullptr) return fail(cudaErrorStreamCaptureUnsupported);
  if (stream_of(handle).capture != nullptr) return fail(cudaErrorIllegalState);
  auto* capture = new Capture{++last_id, mode, std::this_thread::get_id()};
  stream_of(handle).capture = machine().captures[capture->id] = capture;
  return cudaSuccess;
}

SIM_API cudaError_t cudaStreamEndCapture(cudaStream_t handle, Capture** graph) {
  SIM_ENTER(kContext);
  Capture* capture = stream_of(handle).capture;
  *graph = nullptr;
  if (capture == nullptr) return fail(cudaErrorIllegalState);
  machine().captures.erase(capture->id);
  for (sim::Stream* stream : machine().streams) {
    if (stream->capture == capture) stream->capture = nullptr;
  }
  if (capture->invalidated) {
    delete capture;
    return fail(cudaErrorStreamCaptureInvalidated);
  }
  *graph = capture;
  return cudaSuccess;
}

SIM_API cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  SIM_ENTER(kContext);
  if (sim::implicit_capture(stream_of(handle))) return fail(cudaErrorStreamCaptureImplicit);
  const Capture* capture = stream_of(handle).capture;
  *status = capture == nullptr     ? cudaStreamCaptureStatusNone
            : capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                   : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

// Later arguments differ between CUDA 12 and 13, and are left as the caller set them.
SIM_API cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                             unsigned long long* id, Capture** graph) {
  if (auto error = cudaStreamIsCapturing(handle, status)) return error;
  SIM_ENTER(kContext);
  Capture* capture = stream_of(handle).capture;
  if (id != nullptr) *id = capture != nullptr ? capture->id : 0;
  if (graph != nullptr) *graph = capture;
  return cudaSuccess;
}

SIM_API cudaError_t cudaStreamGetCaptureInfo_v2(cudaStream_t handle,
                                                cudaStreamCaptureStatus* status,
                                                unsigned long long* id, Capture** graph) {
  return cudaStreamGetCaptureInfo(handle, status, id, graph);
}

SIM_API cudaError_t cudaGraphGetNodes(Capture* graph, void*, size_t* count) {
  *count = graph->work.size();
  return cudaSuccess;
}

SIM_API cudaError_t cudaGraphInstantiateWithFlags(Capture** executable, Capture* graph) {
  *executable = new Capture(*graph);
  return cudaSuccess;
}

SIM_API cudaError_t cudaGraphLaunch(Capture* executable, cudaStream_t handle) {
  SIM_ENTER(kContext);
  for (const sim::Work& work : executable->work) {
    if (auto error = call.enqueue(stream_of(handle), work)) return error;
  }
  return cudaSuccess;
}

SIM_API cudaError_t cudaGraphDestroy(Capture* graph) {
  delete graph;
  return cudaSuccess;
}

SIM_API cudaError_t cudaGraphExecDestroy(Capture* executable) {
  return cudaGraphDestroy(executable);
}
