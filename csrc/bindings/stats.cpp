// Statistics and limits: a module of its own, so that ranks can be merged without torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "metrics/registry.h"

PYBIND11_MODULE(_stats, module) {
  namespace py = pybind11;
  using namespace py::literals;
  using namespace torchpace::metrics;
  module.attr("MAX_NAMES") = Names::kMaxNames;
  module.attr("MAX_DEPTH") = Names::kMaxDepth;
  module.attr("MAX_IN_FLIGHT") = Registry::kMaxInFlight;
  py::class_<Stats>(module, "Stats")
      .def(py::init<>())
      .def(py::init(&Stats::restored), "count"_a, "sum"_a, "min"_a, "max"_a, "nonfinite"_a,
           "keys"_a, "weights"_a)
      .def_readonly("count", &Stats::count)
      .def_readonly("sum", &Stats::sum)
      .def_readonly("min", &Stats::min)
      .def_readonly("max", &Stats::max)
      .def_readonly("nonfinite", &Stats::nonfinite)
      .def_property_readonly("mean", &Stats::mean)
      .def(py::init(&Stats::unpacked))
      .def("packed", &Stats::packed)
      .def("add", &Stats::add)
      .def("merge", &Stats::merge)
      .def("percentile", &Stats::percentile)
      .def("buckets", [](const Stats& stats) {
        std::pair<std::vector<int32_t>, std::vector<double>> buckets;
        stats.histogram.for_each([&](int32_t key, double weight) {
          buckets.first.push_back(key);
          buckets.second.push_back(weight);
        });
        return buckets;
      });
}
