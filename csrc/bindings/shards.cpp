// Shards: a module of its own, which needs neither torch nor CUDA.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include "shards/reader.h"

namespace torchpace::bindings {
namespace {

namespace py = pybind11;
using namespace shards;

// Below this, a copy into a bytearray is cheaper than an object that owns the memory.
constexpr size_t kWorthSharing = 64 << 10;

// A forked child has none of the threads, and may have inherited their lock.
struct OwnReader {
  std::unique_ptr<Reader> reader;
  pid_t pid = getpid();

  OwnReader(std::string index, size_t threads)
      : reader(std::make_unique<Reader>(std::move(index), threads)) {}
  ~OwnReader() {
    if (pid != getpid()) [[maybe_unused]]
      const Reader* abandoned = reader.release();
  }
};

std::shared_ptr<Block> submit(OwnReader& self, std::string shard, uint64_t offset, uint64_t size,
                              uint64_t unpacked_size, uint64_t records_offset, uint32_t count,
                              uint32_t first_wanted, uint32_t wanted) {
  std::shared_ptr<Block> block(new Block{std::move(shard), offset, size, unpacked_size,
                                         records_offset, count, first_wanted, wanted});
  self.reader->submit(block);
  return block;
}

py::dict take(OwnReader& self, Block& block, size_t position) {
  while (!block.is_done) {
    if (self.pid != getpid()) throw std::runtime_error("an iterator cannot be used after a fork");
    PyThreadState* state = PyEval_SaveThread();
    self.reader->wait(block, std::chrono::milliseconds(50));
    PyEval_RestoreThread(state);
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }
  if (!block.error.empty()) throw py::value_error(block.error);
  Block::Sample sample = std::move(block.samples.at(position));
  if (!sample.error.empty()) throw py::value_error(sample.error);
  py::dict members;
  for (auto& [field, bytes] : sample.members) {
    members[py::str(field)] = bytes.size < kWorthSharing
                                  ? py::object(py::bytearray(bytes.data.get(), bytes.size))
                                  : py::memoryview(py::cast(std::move(bytes)));
  }
  return members;
}

py::tuple write_sample(const std::vector<std::tuple<std::string, py::bytes, bool>>& members) {
  std::vector<std::string_view> contents;
  contents.reserve(members.size());
  for (const auto& member : members) contents.emplace_back(std::get<1>(member));
  std::string tar;
  uint32_t sum = 0;
  {
    const py::gil_scoped_release no_gil;
    for (size_t i = 0; i < members.size(); ++i) {
      append_member(tar, std::get<0>(members[i]), contents[i], std::get<2>(members[i]));
    }
    sum = checksum(tar);
  }
  return py::make_tuple(py::bytes(tar), sum);
}

}  // namespace

PYBIND11_MODULE(_shards, module) {
  module.def("write_sample", &write_sample);
  py::class_<Bytes>(module, "Bytes", py::buffer_protocol()).def_buffer([](Bytes& bytes) {
    return py::buffer_info(reinterpret_cast<uint8_t*>(bytes.data.get()),
                           static_cast<py::ssize_t>(bytes.size));
  });
  const py::class_<Block, std::shared_ptr<Block>> block_class(module, "Block");
  py::class_<OwnReader>(module, "Reader")
      .def(py::init<std::string, size_t>())
      .def("submit", &submit)
      .def("take", &take);
}

}  // namespace torchpace::bindings
