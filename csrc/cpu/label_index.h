#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace sl::cpu {

// Stands for a label: a string's 128-bit hash, or an integer's bits and its sign.
struct LabelKey {
  uint64_t low;
  uint64_t high;
  bool operator==(const LabelKey&) const = default;
};

// Numbers distinct keys from 0, in the order of their arrival. It is a hash table with linear
// probing, which a whole column can read with its cache misses overlapped.
class LabelIndex {
 public:
  static constexpr int64_t kAbsent = -2;

  void add(std::span<const LabelKey> keys);
  // Writes `first` plus each key's number, or kAbsent. Returns whether it had them all.
  bool find(std::span<const LabelKey> keys, int64_t first, int64_t* places) const;

 private:
  struct Slot {
    LabelKey key{};
    int64_t place = kAbsent;
  };

  size_t home_of(const LabelKey& key) const;
  size_t slot_of(const LabelKey& key) const;

  std::vector<Slot> slots_ = std::vector<Slot>(2);  // a power of two, under half of them taken
  int64_t count_ = 0;
};

}  // namespace sl::cpu
