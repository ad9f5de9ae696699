#include "bindings/bindings.h"
#include "ops/ops.h"
#include "prefetch/pipeline.h"

namespace torchpace::bindings {
namespace {

using prefetch::Pipeline;
using prefetch::Transfer;
using namespace std::chrono_literals;

void close(Pipeline& pipeline) {
  if (device::is_running()) without_gil([&] { pipeline.close(); });
}

// A forked child has no pipeline thread to join, so it leaves the object alone.
struct ClosePipeline {
  void operator()(Pipeline* pipeline) const {
    close(*pipeline);
    if (device::is_running()) delete pipeline;
  }
};

void wait_for(Pipeline& pipeline, const Transfer& transfer, Transfer::Stage stage) {
  while (transfer.stage < stage) {
    bool is_open = true;
    without_gil([&] { is_open = pipeline.wait(transfer, stage, 50ms); });
    if (!is_open) throw prefetch::Cancelled();
    check_signals();
  }
}

uintptr_t hand_over(Pipeline& pipeline, const Transfer& transfer, size_t bytes) {
  wait_for(pipeline, transfer, Transfer::Stage::kIssued);
  try {
    const device::DeviceScope scope(pipeline.device());
    const device::Stream consumer = device::current_stream(pipeline.device());
    if (device::is_capturing(consumer)) {
      throw device::Error("a batch cannot be delivered during graph capture; fetch it beforehand");
    }
    pipeline.hand_over(transfer, bytes, consumer);
    return reinterpret_cast<uintptr_t>(consumer.handle);
  } catch (const device::Error& error) {
    throw std::runtime_error(std::string("prefetch: ") + error.what());
  }
}

}  // namespace

void bind_prefetch(py::module_& module) {
  // Streams cross as integers because that is how torch.cuda.Stream holds them.
  module.def("side_stream", [](int device) {
    return reinterpret_cast<uintptr_t>(prefetch::side_stream(device).handle);
  });
  module.def("relax_this_thread", [](int device) {
    const device::DeviceScope scope(device);
    device::relax_this_thread();
  });

  const py::class_<Transfer, std::shared_ptr<Transfer>> transfer_class(module, "Transfer");
  py::class_<Pipeline, std::unique_ptr<Pipeline, ClosePipeline>>(module, "Pipeline")
      .def(py::init<int, size_t>())
      .def("submit", [](Pipeline& self) { return self.submit(ops::collect_copies()); })
      .def("wait_until_read",
           [](Pipeline& self, const Transfer& transfer) {
             wait_for(self, transfer, Transfer::Stage::kSourcesRead);
           })
      .def("hand_over", &hand_over)
      .def("unreached_bytes", &Pipeline::unreached_bytes)
      .def("take_totals",
           [](Pipeline& self) {
             const prefetch::Totals totals = self.take_totals();
             return py::make_tuple(totals.staging_ms, totals.copy_ms, totals.bytes,
                                   totals.timed_bytes);
           })
      .def("close", &close);
}

}  // namespace torchpace::bindings
