#include "trace/scanner.h"

#include <doctest/doctest.h>

#include "../memory_file.h"
#include "trace/output.h"

using namespace torchpace::trace;

namespace {

struct Scanned : Visitor {
  explicit Scanned(const std::string& bytes, bool salvage = false) {
    const File file(bytes);
    Source source(file.descriptor, {});
    result = scan(source, *this, salvage);
  }
  void on_event(const Event& event, const Extent&) override {
    names.emplace_back(event.name);
    streams.push_back(event.stream_id().stream);
  }

  ScanResult result;
  std::vector<std::string> names;
  std::vector<int64_t> streams;
};

std::string event(const std::string& name) { return R"({"ph":"X","name":")" + name + "\"}"; }

std::string gzipped(const std::string& text) {
  const File file;
  Output output(file.descriptor, true);
  output.write(text);
  output.finish();
  return file.bytes();
}

}  // namespace

TEST_CASE("only the events' own fields are read, in any order and layout") {
  const Scanned found(R"({"other": [{"ph": "X", "name": "no"}], "traceEvents" : [
      { "args": {"name": "inner", "stream": 7}, "name" : "kernel", "ph": "X" } ]})");
  CHECK(found.names == std::vector<std::string>{"kernel"});
  CHECK(found.streams == std::vector<int64_t>{7});
  CHECK(found.result.repairs.empty());
}

TEST_CASE("events of every length survive the edges of buffers, plain and gzipped") {
  std::vector<std::string> names;
  std::string text = "[";
  for (size_t i = 0; i < 3000; ++i)
    text += event(names.emplace_back(std::string(i, 'x') + "é\\\"")) + ",";
  text.back() = ']';
  CHECK(Scanned(text).names == names);
  CHECK(Scanned(gzipped(text)).names == names);
  CHECK(Scanned(gzipped(text.substr(0, 999)) + gzipped(text.substr(999))).names == names);
}

TEST_CASE("what only looks like an event, or needs a repair, is read as in a small trace") {
  for (const std::string& decoy : {std::string(R"(}, {})"), std::string("plain")}) {
    std::vector<std::string> names;
    std::string text = "[";
    for (size_t i = 0; i < 60'000; ++i) {
      names.push_back(std::to_string(i) + decoy);
      const std::string args =
          decoy == "plain" ? "1" : "[" + event("inner") + "," + event("in") + ",0]";
      text += R"({"ph":"X","name":")" + names.back() + R"(","args":{"a":)" +
              (i % 5000 == 0 ? "nan" : args) + "}},\n";
    }
    const Scanned found(text + event(names.emplace_back("last")) + "]");
    CHECK(found.names == names);
    CHECK(found.result.repairs.begin()->second == 12);
  }
}

TEST_CASE("a trace cut at any byte is an error, and salvage keeps the whole events") {
  const std::string one = event("a"), text = "[" + one + "," + one + "," + one + "]";
  for (size_t size = one.size() + 2; size < text.size() - 1; ++size) {
    CAPTURE(size);
    CHECK_THROWS_AS(Scanned(text.substr(0, size)), InputError);
    CHECK(Scanned(text.substr(0, size), true).names.size() == size / (one.size() + 1));
  }
}

TEST_CASE("a wrong checksum is an error, and salvage keeps what came before it") {
  std::string bytes = gzipped("[" + event("a") + "]");
  bytes[bytes.size() - 6] ^= 1;
  CHECK_THROWS_WITH_AS(Scanned{bytes}, doctest::Contains("gzip stream is damaged"), InputError);
  CHECK(Scanned(bytes, true).names.size() == 1);
}

TEST_CASE("the invalid JSON that profilers write is repaired, and the next event is read") {
  for (const char* name : {"say \"hi\" now", "C:\\dir", "line\nbreak", "\xff", "\xed\xa0\x80"}) {
    const Scanned found("[" + event(name) + "," + event("next") + "]");
    CHECK(found.result.repairs.size() == 1);
    CHECK(found.names == std::vector<std::string>{name, "next"});
  }
}

TEST_CASE("deep nesting is refused, and does not exhaust the stack") {
  CHECK_THROWS_AS(Scanned(R"([{"ph":"X","args":)" + std::string(1 << 20, '[')), InputError);
}

TEST_CASE("times are exact to the nanosecond") {
  CHECK(time_of("1700000000123456.789") == 1700000000123456789);
  CHECK(time_of("1.5e3") == 1500000);
  CHECK(!time_of("1e30"));
  CHECK(!integer_of("9223372036854775808"));
}
