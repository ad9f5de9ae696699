// The heartbeat, and signals.
#include "bindings/bindings.h"
#include "interpreter/gil.h"
#include "publish/heartbeat.h"
#include "publish/signals.h"

namespace torchpace::bindings {

void bind_publish(py::module_& module) {
  using publish::Heartbeat;
  py::class_<Heartbeat, std::shared_ptr<Heartbeat>>(module, "Heartbeat")
      .def(py::init([](Registry& registry, double every_s, std::optional<double> hang_after_s) {
        return Heartbeat::start(registry.core->start_pulse(), every_s, hang_after_s);
      }))
      .def("set", &Heartbeat::set)
      .def("flush",
           [](Heartbeat& self, double timeout_s) {
             const WithoutGil released;
             return self.flush(timeout_s);
           })
      .def("rest",
           [](Heartbeat& self, double timeout_s, double silence) {
             const WithoutGil released;
             return self.rest(timeout_s, silence);
           })
      .def("watch", &Heartbeat::watch)
      .def("has_request", &Heartbeat::has_request)
      .def("stop", &Heartbeat::stop)
      .def("beat", [](const Heartbeat& self) { return py::bytes(self.beat()); })
      .def("silence", &Heartbeat::silence)
      .def("problem", &Heartbeat::problem);
  module.def("drop_pulse", [](Registry& registry) { registry.core->drop_pulse(); });
  module.attr("FATAL") = publish::kFatal;
  module.def("watch_signal", &publish::watch_signal);
  module.def("unwatch_signal", &publish::unwatch_signal);
  module.def("die_of_signal", &publish::die_of_signal);
}

}  // namespace torchpace::bindings
