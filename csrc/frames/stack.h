// The Python call stack of any thread. Nothing here takes the GIL, and all of it is thread-safe.
//
// Note [Stacks without the GIL]
// Asking for the GIL would disturb the training thread, and the answer would come up to 5 ms late
// or at its next call into torch: on an innocent line. So its frames are copied while it runs, as
// a profiler in another process would. A copy can be torn, so every object's type is checked.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace torchpace::frames {

struct Thread {
  const void* state = nullptr;  // null for a thread that Python does not know

  static Thread current();
};

struct Frame {
  const void* code = nullptr;
  int64_t offset = 0;          // of the instruction, in bytes
  const void* self = nullptr;  // its first variable
};

// Stands for the calling thread's innermost frame, for as long as that runs.
const void* own_frame();

struct Line {
  std::u32string file;
  std::u32string function;
  int number = 0;
  auto operator<=>(const Line&) const = default;
};

// Ids last as long as the process. Past kMaxLines, new lines are left out of stacks.
using LineId = uint32_t;
using Stack = std::vector<LineId>;  // outermost first
constexpr size_t kMaxLines = 32768;

// Call it before any thread takes a snapshot, so that no fork can catch the table half made.
void prepare_lines();
Line line_of(LineId id);

// A thread's innermost frames at one moment. Taking it is quick, and naming them comes after.
class Snapshot {
 public:
  // With `outer`, it has only the frames which that one has called, and knows their `self`.
  Snapshot(Thread thread, size_t max_depth, const void* outer = nullptr);

  // Empty where the copy was torn or refused.
  std::optional<Stack> stack() const;
  size_t depth() const { return frames_.size(); }
  // Of the frame that is `index` from the outermost. Empty where it cannot be read.
  std::string class_of_self(size_t index) const;
  bool holds_gil() const { return holds_gil_; }

 private:
  bool is_own_;
  bool is_whole_ = true;
  bool holds_gil_ = false;
  std::vector<Frame> frames_;  // innermost first
};

}  // namespace torchpace::frames
