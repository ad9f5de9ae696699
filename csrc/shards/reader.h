#pragma once

#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "shards/block.h"

namespace torchpace::shards {

// Threads that read, verify and decompress blocks in the order of their submission. How much is
// in memory is up to the caller, who decides how far ahead to submit.
class Reader {
 public:
  Reader(std::string index, size_t threads);
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  // Drops what is queued. It does not wait for reads in progress, which dead storage never ends.
  ~Reader();

  void submit(std::shared_ptr<Block> block);
  void wait(const Block& block, std::chrono::milliseconds timeout);

  // A forked child has none of the threads, and may have inherited their lock.
  bool is_forked() const { return pid_ != getpid(); }

 private:
  struct Shared {
    std::string index;
    std::mutex mutex;
    std::condition_variable work;
    std::condition_variable progress;
    std::deque<std::shared_ptr<Block>> queue;
    bool closing = false;
  };
  static void run(const std::shared_ptr<Shared>& shared);

  const pid_t pid_ = getpid();
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

}  // namespace torchpace::shards
