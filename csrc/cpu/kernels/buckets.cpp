// Scalar loops behind cpu/buckets.h. They are kernels for the sake of the instructions that count
// bits and prefetch for writing, which baseline x86-64 lacks.
#include <algorithm>
#include <bit>

#include "core/arithmetic.h"
#include "cpu/kernels/entry_points.h"

namespace sl::cpu::SL_ISA {
namespace {

// A room overflows only if the indices have changed since they were counted.
template <class T, class Index>
bool move_typed(const Distribution plan, Range entries) {
  constexpr int64_t kBytesAhead = 3 * kCacheLine;
  const Rows& x = plan.x;
  const T* values = x.values.as<T>();
  const auto move = [&](int64_t k, int64_t row) SL_ALWAYS_INLINE {
    const int64_t column = read_once(x.indices.as<Index>()[k]);
    if (!in_range(column, x.features)) [[unlikely]]
      return false;
    Room& room = plan.rooms[column >> plan.shift];
    if (room.next == room.end) [[unlikely]]
      return false;
    Entry<T>* entry = static_cast<Entry<T>*>(plan.entries) + room.next++;
    prefetch_to_write(reinterpret_cast<uintptr_t>(entry) + kBytesAhead);  // from another core
    entry->column = static_cast<int32_t>(column);
    entry->row = static_cast<int32_t>(row);
    entry->value = values[k];
    return true;
  };
  int64_t k = entries.begin;
  if (x.has_one_in_each_row) {
    while (k < entries.end && move(k, k)) ++k;
    return k == entries.end;
  }
  for (int64_t row = row_of_entry(x, k); k < entries.end; ++row) {
    for (const int64_t end = std::min<int64_t>(x.offsets[row + 1], entries.end); k < end; ++k) {
      if (!move(k, row)) return false;
    }
  }
  return true;
}

// No sorting: columns are marked in a bitmap, and a column's slot is the number of marks before it.
template <class T>
int64_t rank_typed(const Bucket bucket, int shift) {
  constexpr int64_t kMostWords = (int64_t{1} << kMostBitmapShift) / 64;
  constexpr int64_t kBytesAhead = 12 * kCacheLine;
  uint64_t marks[kMostWords];
  int32_t marks_before[kMostWords];
  const auto words = static_cast<uint32_t>(ceil_div(int64_t{1} << shift, 64));
  const auto* entries = static_cast<const Entry<T>*>(bucket.entries);

  std::fill_n(marks, words, 0);
  for (int64_t k = 0; k < bucket.size; ++k) {
    prefetch(reinterpret_cast<uintptr_t>(entries + k) + kBytesAhead);
    const uint32_t column = entries[k].column;
    marks[column / 64 & (words - 1)] |= uint64_t{1} << (column % 64);
  }
  int32_t count = 0;
  for (uint32_t word = 0; word < words; ++word) {
    marks_before[word] = count;
    count += std::popcount(marks[word]);
  }
  for (int64_t k = 0; k < bucket.size; ++k) {
    const uint32_t column = entries[k].column;
    const uint32_t word = column / 64 & (words - 1);
    const int32_t slot =
        marks_before[word] + std::popcount(marks[word] & ~(~uint64_t{0} << (column % 64)));
    bucket.slots[k] = slot;
    bucket.columns[slot] = static_cast<int32_t>(column);
  }
  return count;
}

}  // namespace

// Counts into the end of each room.
bool count_by_bucket(const Distribution& given, Range entries) {
  const Distribution plan = given;
  return with_index_type(plan.x.indices.type, [&]<class Index>(Index) {
    SL_UNROLL
    for (int64_t k = entries.begin; k < entries.end; ++k) {
      const int64_t column = read_once(plan.x.indices.as<Index>()[k]);
      if (!in_range(column, plan.x.features)) [[unlikely]]
        return false;
      ++plan.rooms[column >> plan.shift].end;
    }
    return true;
  });
}

bool move_to_buckets(const Distribution& plan, Range entries) {
  return with_real_type(plan.x.values.type, [&]<class T>(T) {
    return with_index_type(plan.x.indices.type,
                           [&]<class Index>(Index) { return move_typed<T, Index>(plan, entries); });
  });
}

// Fills in the bucket's slots and columns, and returns the number of columns.
int64_t rank(const Bucket& bucket, int shift) {
  return with_real_type(bucket.type, [&]<class T>(T) { return rank_typed<T>(bucket, shift); });
}

}  // namespace sl::cpu::SL_ISA
