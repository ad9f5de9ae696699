#include "trace/output.h"

#include <zlib.h>

#include <memory>
#include <utility>

#include "trace/write_all.h"

namespace torchpace::trace {
namespace {

constexpr int kLevel = 3;  // speed matters more here than the last few percent

}  // namespace

Output::Output(int descriptor, bool compress) : descriptor_(descriptor) {
  if (!compress) return;
  writer_ = std::async(std::launch::async, [this] {
    const std::unique_ptr<Channel, void (*)(Channel*)> closer(&blocks_,
                                                              [](Channel* c) { c->close(); });
    deflate_all();
  });
}

void Output::send() {
  if (!writer_.valid()) {
    write_all(descriptor_, block_, "writing the output");
    block_.clear();
  } else if (!blocks_.push(std::exchange(block_, {}))) {
    writer_.get();  // throws what stopped it
  }
}

void Output::finish() {
  send();
  blocks_.close();
  if (writer_.valid()) writer_.get();
}

void Output::deflate_all() {
  z_stream stream{};
  if (deflateInit2(&stream, kLevel, Z_DEFLATED, 16 + MAX_WBITS, 8, Z_DEFAULT_STRATEGY) != Z_OK) {
    throw std::bad_alloc();
  }
  const std::unique_ptr<z_stream, decltype(&deflateEnd)> ender(&stream, deflateEnd);
  std::string packed(kBlock, '\0');
  for (bool is_last = false; !is_last;) {
    auto block = blocks_.pop();
    is_last = !block;
    stream.next_in = block ? reinterpret_cast<Bytef*>(block->data()) : nullptr;
    stream.avail_in = block ? static_cast<uInt>(block->size()) : 0;
    do {
      stream.next_out = reinterpret_cast<Bytef*>(packed.data());
      stream.avail_out = kBlock;
      deflate(&stream, is_last ? Z_FINISH : Z_NO_FLUSH);
      write_all(descriptor_, {packed.data(), kBlock - stream.avail_out}, "writing the output");
    } while (stream.avail_out == 0);
  }
}

}  // namespace torchpace::trace
