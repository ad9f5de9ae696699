#include "frames/stack.h"

#include <array>

#include "frames/layout.h"
#include "frames/lines.h"

namespace torchpace::frames {
namespace {

constexpr size_t kMaxClassName = 48;

Memory memory_of(bool is_own) {
  return Memory(is_own ? Memory::Owner::kThisThread : Memory::Owner::kAnotherThread);
}

}  // namespace

Thread Thread::current() { return {PyGILState_GetThisThreadState()}; }

const void* own_frame() {
  const auto* state = static_cast<const PyThreadState*>(Thread::current().state);
  Memory memory = memory_of(true);
  return state != nullptr ? layout::innermost(memory, state) : nullptr;
}

Snapshot::Snapshot(Thread thread, size_t max_depth, const void* outer)
    : is_own_(thread.state == PyGILState_GetThisThreadState()) {
  const auto* state = static_cast<const PyThreadState*>(thread.state);
  if (state == nullptr) return;
  Memory memory = memory_of(is_own_);
  holds_gil_ = layout::holds_gil(memory, state);
  const layout::RawFrame* frame = layout::innermost(memory, state);
  // A torn chain can be a circle.
  for (size_t left = 2 * max_depth; frame != nullptr && left > 0 && frames_.size() < max_depth;
       --left, frame = layout::caller(memory, frame)) {
    if (frame == outer) break;
    if (!layout::is_python(memory, frame)) continue;
    frames_.push_back(layout::decode(memory, frame));
    if (outer != nullptr) frames_.back().self = layout::first_variable(memory, frame);
  }
  is_whole_ = !memory.has_failed && (outer == nullptr || frame == outer);
}

std::string Snapshot::class_of_self(size_t index) const {
  const Memory memory = memory_of(is_own_);
  PyCellObject object;  // which holds a variable that an inner function uses too
  const void* self = frames_[frames_.size() - 1 - index].self;
  if (!memory.copy(&object, self, offsetof(PyCellObject, ob_ref) + sizeof(void*))) return "";
  if (object.ob_base.ob_type == &PyCell_Type &&
      !memory.copy(&object, object.ob_ref, sizeof(PyObject))) {
    return "";
  }
  const char* name = nullptr;
  std::array<char, kMaxClassName + 1> text{};
  const auto* field = reinterpret_cast<const char*>(object.ob_base.ob_type);
  if (!memory.copy(static_cast<void*>(&name), field + offsetof(PyTypeObject, tp_name),
                   sizeof name) ||
      !memory.copy(text.data(), name, kMaxClassName)) {
    return "";
  }
  return text.data();
}

std::optional<Stack> Snapshot::stack() const {
  if (!is_whole_) return std::nullopt;
  return name_frames(memory_of(is_own_), frames_);
}

}  // namespace torchpace::frames
