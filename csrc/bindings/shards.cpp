// Shards: a module of its own, which needs neither torch nor CUDA.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>

#include "interpreter/gil.h"
#include "shards/reader.h"

namespace torchpace::bindings {
namespace {

namespace py = pybind11;
using namespace py::literals;
using namespace shards;

// Below this, a copy into a bytearray is cheaper than an object that owns the memory.
constexpr size_t kWorthSharing = 64 << 10;

std::shared_ptr<Block> submit(Reader& self, std::string shard, uint64_t offset, uint64_t size,
                              uint64_t unpacked_size, uint64_t records_offset, uint32_t count,
                              uint32_t first_wanted, uint32_t wanted, bool is_packed) {
  std::shared_ptr<Block> block(new Block{std::move(shard), offset, size, unpacked_size,
                                         records_offset, count, first_wanted, wanted, is_packed});
  self.submit(block);
  return block;
}

std::shared_ptr<Block> unpack(const std::string& records, const py::buffer& tar,
                              uint64_t unpacked_size, bool is_packed) {
  std::shared_ptr<Block> block(new Block{.unpacked_size = unpacked_size, .is_packed = is_packed});
  const py::buffer_info bytes = tar.request();
  interpreter::without_gil([&] {
    block->unpack(records, {static_cast<const char*>(bytes.ptr), static_cast<size_t>(bytes.size)});
  });
  block->is_done = true;
  return block;
}

py::object object_of(Bytes& bytes, bool is_packed) {
  if (!is_packed) return py::bytes(bytes.data.get(), bytes.size);
  if (bytes.size < kWorthSharing) return py::bytearray(bytes.data.get(), bytes.size);
  return py::memoryview(py::cast(std::move(bytes)));
}

py::dict take(Block& block, size_t position) {
  if (!block.error.empty()) throw py::value_error(block.error);
  Block::Sample sample = std::move(block.samples.at(position));
  if (!sample.error.empty()) throw py::value_error(sample.error);
  py::dict members;
  for (auto& [name, bytes] : sample.members) {
    const auto key = py::reinterpret_steal<py::object>(
        PyUnicode_DecodeUTF8(name.data(), std::ssize(name), "surrogateescape"));
    if (!key) throw py::error_already_set();
    members[key] = object_of(bytes, block.is_packed);
  }
  return members;
}

py::dict wait_and_take(Reader& self, Block& block, size_t position) {
  while (!block.is_done) {
    if (self.is_forked()) throw std::runtime_error("an iterator cannot be used after a fork");
    interpreter::without_gil([&] { self.wait(block, std::chrono::milliseconds(50)); });
    interpreter::check_signals();
  }
  return take(block, position);
}

bool is_sound(const Block& block) {
  return std::ranges::all_of(block.samples, &std::string::empty, &Block::Sample::error);
}

}  // namespace

PYBIND11_MODULE(_shards, module) {
  py::class_<Bytes>(module, "Bytes", py::buffer_protocol()).def_buffer([](Bytes& bytes) {
    return py::buffer_info(reinterpret_cast<uint8_t*>(bytes.data.get()),
                           static_cast<py::ssize_t>(bytes.size));
  });
  py::class_<Block, std::shared_ptr<Block>>(module, "Block")
      .def_property_readonly("is_sound", &is_sound);
  py::class_<Reader>(module, "Reader")
      .def(py::init<std::string, size_t>())
      .def("submit", &submit, "shard"_a, "offset"_a, "size"_a, "unpacked_size"_a,
           "records_offset"_a, "count"_a, "first_wanted"_a, "wanted"_a, "is_packed"_a)
      .def("take", &wait_and_take);
  module.def("unpack", &unpack, "records"_a, "tar"_a, "unpacked_size"_a, "is_packed"_a);
  module.def("take", &take);
}

}  // namespace torchpace::bindings
