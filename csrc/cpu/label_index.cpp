#include "cpu/label_index.h"

#include <bit>
#include <utility>

#include "core/compiler.h"

namespace sl::cpu {

size_t LabelIndex::home_of(const LabelKey& key) const {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  const uint64_t spread = key.low * kGoldenRatio;
  return (spread ^ spread >> 32) * kGoldenRatio >> (std::countl_zero(uint64_t{slots_.size()}) + 1);
}

size_t LabelIndex::slot_of(const LabelKey& key) const {
  size_t at = home_of(key);
  while (slots_[at].key != key && slots_[at].place != kAbsent) at = (at + 1) & (slots_.size() - 1);
  return at;
}

void LabelIndex::add(std::span<const LabelKey> keys) {
  constexpr size_t kLeastSlots = 4096;  // a small table is cheap, and is quicker when nearly empty
  if (const size_t needed = 2 * (count_ + keys.size()) + 1; needed > slots_.size()) {
    std::vector<Slot> larger(std::bit_ceil(needed + kLeastSlots / 2));
    for (const Slot& slot : std::exchange(slots_, std::move(larger))) {
      if (slot.place != kAbsent) slots_[slot_of(slot.key)] = slot;
    }
  }
  for (const LabelKey& key : keys) slots_[slot_of(key)] = {key, count_++};
}

bool LabelIndex::find(std::span<const LabelKey> keys, int64_t first, int64_t* places) const {
  bool has_all = true;
  constexpr size_t kAhead = 16;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (i + kAhead < keys.size())
      prefetch(reinterpret_cast<uintptr_t>(&slots_[home_of(keys[i + kAhead])]));
    const int64_t place = slots_[slot_of(keys[i])].place;
    has_all &= place != kAbsent;
    places[i] = place == kAbsent ? kAbsent : first + place;
  }
  return has_all;
}

}  // namespace sl::cpu
