// meter() and its update, on the C API.
#include <array>

#include "bindings/bindings.h"

namespace torchpace::bindings {
namespace {

using metrics::Scalar;

struct MeterState {
  std::shared_ptr<metrics::Registry> registry;
  std::shared_ptr<metrics::Meter> meter;
  bool stands_alone = false;  // then it follows fairseq: `val=`, and None and n < 0 add nothing
};

struct MeterObject {
  PyObject base;
  MeterState state;
};

PyTypeObject* meter_type = nullptr;

MeterState& state_of(py::handle self) { return reinterpret_cast<MeterObject*>(self.ptr())->state; }

py::object new_meter(PyTypeObject* type, MeterState state) {
  PyObject* self = type->tp_alloc(type, 0);
  if (self == nullptr) throw py::error_already_set();
  new (&state_of(self)) MeterState(std::move(state));
  return py::reinterpret_steal<py::object>(self);
}

void update(MeterState& state, std::span<PyObject* const> arguments, PyObject* keywords) {
  std::array<PyObject*, 2> values{};
  parse_arguments("meter.update", arguments, keywords,
                  std::array{state.stands_alone ? "val" : "value", "n"}, 2, values);
  const auto [value, n] = values;
  if (value == nullptr) throw py::type_error("meter.update: give it a value, as in update(loss)");
  if (value == Py_None && state.stands_alone) return;
  const std::string& name = state.meter->column.name;
  auto weight = n != nullptr ? scalar_of(n, *state.registry, "meter.update: n", name) : Scalar(1);
  if (weight && !weight->in_flight() && !metrics::Stats::accepts(0, weight->value())) {
    if (!state.stands_alone) hook("reject_weight")(name, weight->value());
    weight = Scalar(0);
  }
  auto scalar = weight ? scalar_of(value, *state.registry, "meter.update", name) : std::nullopt;
  if (weight && scalar) state.registry->update(state.meter, *std::move(scalar), *std::move(weight));
  tell_notes(*state.registry);
}

PyObject* meter_update(PyObject* self, PyObject* const* arguments, Py_ssize_t count,
                       PyObject* keywords) {
  return guarded([&] {
    MeterState& state = state_of(self);
    if (keywords == nullptr && (count == 1 || count == 2)) {
      const auto value = plain_number(arguments[0]);
      const auto weight = count == 2 ? plain_number(arguments[1]) : 1.0;
      if (value && weight && metrics::Stats::accepts(0, *weight)) {
        state.registry->update(*state.meter, *value, *weight);
        return py::none();
      }
    }
    update(state, {arguments, static_cast<size_t>(count)}, keywords);
    return py::none();
  });
}

// Waits for this meter's values, and for nothing else.
const metrics::Meter& settled(PyObject* self) {
  const MeterState& state = state_of(self);
  const metrics::Ticket ticket = state.registry->ticket();
  wait_until([&] {
    state.registry->collect();
    return state.registry->has_passed(ticket, *state.meter);
  });
  tell_notes(*state.registry);
  return *state.meter;
}

template <py::object (*Read)(const metrics::Meter&)>
PyObject* getter(PyObject* self, void*) {
  return guarded([&] { return Read(settled(self)); });
}

py::object avg_of(const metrics::Meter& meter) {
  return py::float_(meter.stats.count > 0 ? meter.stats.sum / meter.stats.count : NAN);
}
py::object val_of(const metrics::Meter& meter) {
  return meter.last_update > 0 ? py::object(py::float_(meter.last)) : py::none();
}
py::object sum_of(const metrics::Meter& meter) { return py::float_(meter.stats.sum); }
py::object count_of(const metrics::Meter& meter) { return hook("whole")(meter.stats.count); }
py::object nonfinite_of(const metrics::Meter& meter) { return py::int_(meter.stats.nonfinite); }
py::object all_of(const metrics::Meter& meter) {
  return py::make_tuple(metrics::Stats(meter.stats), val_of(meter), meter.nonfinite_sum);
}

int meter_restore(PyObject* self, PyObject* value, void*) {
  PyObject* none = guarded([&] {
    if (value == nullptr) throw py::type_error("a meter's state cannot be deleted");
    const auto parts = py::reinterpret_borrow<py::tuple>(value);
    auto stats = parts[0].cast<metrics::Stats>();
    const bool has_last = !parts[1].is_none();
    const double last = has_last ? parts[1].cast<double>() : 0;
    const auto nonfinite_sum = parts[2].cast<double>();
    metrics::Meter& meter = *state_of(self).meter;
    state_of(self).registry->reset(meter);
    meter.stats = std::move(stats);
    meter.last = last;
    meter.last_update = meter.updates = has_last ? 1 : 0;
    meter.nonfinite_sum = nonfinite_sum;
    return py::none();
  });
  Py_XDECREF(none);
  return none != nullptr ? 0 : -1;
}

PyObject* meter_reset(PyObject* self, PyObject*) {
  return guarded([&] {
    state_of(self).registry->reset(*state_of(self).meter);
    return py::none();
  });
}

PyObject* meter_new(PyTypeObject* type, PyObject*, PyObject*) {
  return guarded([&] {
    auto meter = std::make_shared<metrics::Meter>();
    meter->column.name = type->tp_name;
    return new_meter(type, {std::make_shared<metrics::Registry>(), std::move(meter), true});
  });
}

void meter_dealloc(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  state_of(self).~MeterState();
  type->tp_free(self);
  Py_DECREF(type);
}

py::object find_meter(RegistryHandle& registry, PyObject* name) {
  const std::string_view text = name_of(name, "meter");
  if (PyObject* known = PyDict_GetItem(registry.meters.ptr(), name)) {
    return py::reinterpret_borrow<py::object>(known);
  }
  py::object meter = new_meter(meter_type, {registry.core, registry.core->names.meter(text)});
  if (state_of(meter).meter->order != 0) registry.meters[name] = meter;
  tell_notes(*registry.core);
  return meter;
}

PyObject* meter(PyObject*, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
  return guarded([&] {
    if (count == 1 && keywords == nullptr) return find_meter(default_registry(), arguments[0]);
    std::array<PyObject*, 1> name{};
    parse_arguments("meter", {arguments, static_cast<size_t>(count)}, keywords, std::array{"name"},
                    1, name);
    return find_meter(default_registry(), name[0]);
  });
}

PyObject* meter_in(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return guarded([&] {
    if (count != 2) throw py::type_error("meter_in: expected a registry and a name");
    return find_meter(py::handle(arguments[0]).cast<RegistryHandle&>(), arguments[1]);
  });
}

}  // namespace

void bind_meter(py::module_& module) {
  static auto methods = std::to_array<PyMethodDef>({
      {"update", as_method(meter_update), METH_FASTCALL | METH_KEYWORDS,
       "update($self, value, n=1)\n--\n\nAdds a number or a one-element tensor, with weight n."},
      {"reset", meter_reset, METH_NOARGS, "Forgets every value so far."},
      {},
  });
  static auto attributes = std::to_array<PyGetSetDef>({
      {"avg", getter<avg_of>, nullptr, "The weighted mean, or NaN while empty.", nullptr},
      {"val", getter<val_of>, nullptr, "The latest value, or None.", nullptr},
      {"sum", getter<sum_of>, nullptr, "The sum of value * n.", nullptr},
      {"count", getter<count_of>, nullptr, "The sum of n.", nullptr},
      {"nonfinite", getter<nonfinite_of>, nullptr, "How many values were NaN or inf.", nullptr},
      {"_state", getter<all_of>, meter_restore, nullptr, nullptr},
      {},
  });
  static auto slots = std::to_array<PyType_Slot>({
      {Py_tp_methods, methods.data()},
      {Py_tp_getset, attributes.data()},
      {Py_tp_new, reinterpret_cast<void*>(meter_new)},
      {Py_tp_dealloc, reinterpret_cast<void*>(meter_dealloc)},
      {},
  });
  static PyType_Spec spec{"torchpace._native.Meter", sizeof(MeterObject), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots.data()};
  static auto functions = std::to_array<PyMethodDef>({
      {"meter", as_method(meter), METH_FASTCALL | METH_KEYWORDS,
       "meter(name)\n--\n\nThe meter of that name. Updates never wait for the GPU; reads do."},
      {"meter_in", as_method(meter_in), METH_FASTCALL, nullptr},
      {},
  });
  meter_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  if (meter_type == nullptr || PyModule_AddFunctions(module.ptr(), functions.data()) != 0) {
    throw py::error_already_set();
  }
  module.attr("Meter") = py::handle(reinterpret_cast<PyObject*>(meter_type));
}

}  // namespace torchpace::bindings
