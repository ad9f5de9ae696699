// Compact tables for what traces repeat millions of times.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

namespace torchpace::trace {

// Numbers each distinct text, from zero.
class Interner {
 public:
  uint32_t number_of(std::string_view text) {
    if (last_ < texts_.size() && texts_[last_] == text) return last_;
    if (const auto found = numbers_.find(text); found != numbers_.end())
      return last_ = found->second;
    last_ = size();
    numbers_.emplace(texts_.emplace_back(text), last_);
    return last_;
  }
  std::optional<uint32_t> find(std::string_view text) const {
    const auto found = numbers_.find(text);
    return found != numbers_.end() ? std::optional(found->second) : std::nullopt;
  }
  const std::string& text_of(uint32_t number) const { return texts_[number]; }
  uint32_t size() const { return static_cast<uint32_t>(texts_.size()); }

 private:
  std::deque<std::string> texts_;
  std::unordered_map<std::string_view, uint32_t> numbers_;
  uint32_t last_ = 0;
};

// Numbers each (pid, tid), and each pid. "7", 7 and 7.0 are the same.
class Lanes {
 public:
  uint32_t number_of(std::string_view pid, std::string_view tid) {
    if (pid.size() > 7 || tid.size() > 7) return look_up(pid, tid);
    const std::pair key(packed(pid), packed(tid));
    Recent& recent = recent_[(key.first * kOdd + key.second) * kOdd >> 58];
    if (recent.key != key) recent = {key, look_up(pid, tid)};
    return recent.lane;
  }
  uint32_t process_of(uint32_t lane) const { return processes_of_[lane]; }

 private:
  struct Recent {
    std::pair<uint64_t, uint64_t> key;
    uint32_t lane = 0;
  };
  static constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;

  // Never zero.
  static uint64_t packed(std::string_view text) {
    uint64_t word = 1;
    for (const char c : text) word = word << 8 | static_cast<unsigned char>(c);
    return word;
  }

  uint32_t look_up(std::string_view pid, std::string_view tid) {
    for (std::string_view* id : {&pid, &tid}) id->remove_suffix(id->ends_with(".0") ? 2 : 0);
    const uint32_t lane = lanes_.number_of(key_.assign(pid).append(1, '\0').append(tid));
    if (lane == processes_of_.size()) processes_of_.push_back(processes_.number_of(pid));
    return lane;
  }

  std::array<Recent, 64> recent_{};  // ids that short are nearly all, and need no hash of text
  Interner lanes_;
  Interner processes_;
  std::deque<uint32_t> processes_of_;
  std::string key_;
};

// A set of (group, id). Ids come in dense runs, so it keeps a bit for each.
class IdSet {
 public:
  void insert(uint32_t group, int64_t id) { words_[{group, id >> 6}] |= uint64_t{1} << (id & 63); }
  bool contains(uint32_t group, int64_t id) const {
    const auto found = words_.find({group, id >> 6});
    return found != words_.end() && (found->second >> (id & 63) & 1) != 0;
  }
  uint64_t count_without(const IdSet& other) const {
    uint64_t count = 0;
    for (const auto& [key, word] : words_) {
      const auto found = other.words_.find(key);
      count += std::popcount(word & ~(found != other.words_.end() ? found->second : 0));
    }
    return count;
  }

 private:
  using Key = std::pair<uint32_t, int64_t>;
  struct Hash {
    size_t operator()(const Key& key) const noexcept {
      return static_cast<size_t>(key.second) + size_t{key.first} * 0x9E3779B97F4A7C15;
    }
  };
  std::unordered_map<Key, uint64_t, Hash> words_;
};

}  // namespace torchpace::trace
