#include "trace/source.h"

#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "trace/error.h"

namespace torchpace::trace {
namespace {

constexpr size_t kBlock = 256 << 10;
constexpr uint64_t kReportEvery = 8 << 20;

}  // namespace

Source::Source(int descriptor, Progress progress)
    : descriptor_(descriptor), progress_(std::move(progress)) {
  std::string magic(2, '\0');
  read_file(magic.data(), magic.size());
  position_ = 0;
  is_gzip_ = magic == "\x1f\x8b";
  if (!is_gzip_) return;
  inflater_ = std::async(std::launch::async, [this] {
    const std::unique_ptr<Channel, void (*)(Channel*)> closer(&blocks_,
                                                              [](Channel* c) { c->close(); });
    return inflate_all();
  });
}

size_t Source::read_file(char* buffer, size_t capacity) {
  for (;;) {
    const ssize_t size = pread(descriptor_, buffer, capacity, static_cast<off_t>(position_.load()));
    if (size < 0 && errno == EINTR) continue;
    if (size < 0) throw_errno("reading the trace");
    position_ += static_cast<uint64_t>(size);
    return static_cast<size_t>(size);
  }
}

std::string Source::inflate_all() {
  z_stream stream{};
  if (inflateInit2(&stream, 16 + MAX_WBITS) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, decltype(&inflateEnd)> ender(&stream, inflateEnd);
  std::vector<char> input(kBlock);
  for (int status = Z_OK;;) {
    if (stream.avail_in == 0) {
      stream.avail_in = static_cast<uInt>(read_file(input.data(), input.size()));
      stream.next_in = reinterpret_cast<Bytef*>(input.data());
    }
    if (status == Z_STREAM_END) {  // another member may follow, or padding
      if (stream.avail_in == 0 || *stream.next_in != 0x1f) return "";
      inflateReset(&stream);
    }
    std::string block(kBlock, '\0');
    stream.next_out = reinterpret_cast<Bytef*>(block.data());
    stream.avail_out = kBlock;
    status = inflate(&stream, Z_NO_FLUSH);
    block.resize(kBlock - stream.avail_out);
    if (!block.empty() && !blocks_.push(std::move(block))) return "";
    if (status == Z_BUF_ERROR) return "the gzip stream is truncated";
    if (status != Z_OK && status != Z_STREAM_END) {
      return std::string("the gzip stream is damaged: ") +
             (stream.msg != nullptr ? stream.msg : "");
    }
  }
}

size_t Source::read(char* buffer, size_t capacity) {
  if (const uint64_t position = position_; position - reported_ >= kReportEvery && progress_) {
    progress_(position - std::exchange(reported_, position));
  }
  if (!is_gzip_) return read_file(buffer, capacity);
  if (taken_ == block_.size()) {
    block_ = blocks_.pop().value_or("");
    taken_ = 0;
    if (block_.empty() && inflater_.valid()) damage_ = inflater_.get();
  }
  const size_t size = std::min(capacity, block_.size() - taken_);
  std::memcpy(buffer, block_.data() + taken_, size);
  taken_ += size;
  return size;
}

}  // namespace torchpace::trace
