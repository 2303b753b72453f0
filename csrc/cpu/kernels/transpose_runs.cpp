// A counting sort by column of the entries in a block of columns. In sorted rows those are one run
// of each row, so they need not be moved to buckets first.
#include <algorithm>

#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/runs.h"

namespace sl::cpu::SL_ISA {
namespace {

template <class T, class Index>
SL_APART int64_t count_typed(const BlockOfRuns own) {
  const Rows& x = own.x;
  std::fill_n(own.places, own.columns.size(), 0);
  int64_t entries = 0;
  for (int64_t row = 0; row < x.count; ++row) {
    prefetch_entries<T>(x, own.next[std::min(row + 4, x.count - 1)]);
    int64_t k = own.next[row];
    for (const int64_t end = x.offsets[row + 1]; k < end; ++k) {
      const int64_t column = column_at<Index>(x, k);
      if (!own.columns.contains(column)) break;
      ++own.places[column - own.columns.begin];
    }
    own.ends[row] = static_cast<int32_t>(k);
    entries += k - own.next[row];
  }
  return entries;
}

// Turns the counts into places, and lists the columns that have any entry.
int64_t list_columns(const BlockOfRuns own, const Transpose out) {
  int64_t distinct = 0;
  int32_t total = 0;
  for (int64_t i = 0; i < own.columns.size(); ++i) {
    const int32_t count = own.places[i];
    own.places[i] = out.offsets[distinct] = total;
    out.row_ids[distinct] = own.columns.begin + i;
    distinct += static_cast<int64_t>(count > 0);
    total += count;
  }
  out.offsets[distinct] = total;
  return distinct;
}

template <class T, class Index>
SL_APART bool place_typed(const BlockOfRuns own, const Transpose out, int64_t entries) {
  for (int64_t row = 0; row < own.x.count; ++row) {
    const int64_t end = own.ends[row];
    for (int64_t k = own.next[row]; k < end; ++k) {
      const int64_t column = column_at<Index>(own.x, k);
      if (!own.columns.contains(column)) [[unlikely]]
        return false;
      const int32_t place = own.places[column - own.columns.begin]++;
      if (place >= entries) [[unlikely]]
        return false;
      out.rows[place] = static_cast<int32_t>(row);
      static_cast<T*>(out.values)[place] = own.x.values.as<T>()[k];
    }
    own.next[row] = static_cast<int32_t>(end);
  }
  return true;
}

}  // namespace

// Finds where the runs end, and returns the number of their entries.
int64_t count_runs(const BlockOfRuns& own) {
  return with_real_type(own.x.values.type, [&]<class T>(T) {
    return with_index_type(own.x.indices.type,
                           [&]<class Index>(Index) { return count_typed<T, Index>(own); });
  });
}

// Follows count_runs. Returns the number of distinct columns, or -1 if the batch has changed.
int64_t transpose_runs(const BlockOfRuns& own, const Transpose& out) {
  const int64_t distinct = list_columns(own, out);
  const bool is_done = with_real_type(own.x.values.type, [&]<class T>(T) {
    return with_index_type(own.x.indices.type, [&]<class Index>(Index) {
      return place_typed<T, Index>(own, out, out.offsets[distinct]);
    });
  });
  // Unless each column has filled just its own places, some of them are unwritten.
  bool is_filled = is_done;
  for (int64_t i = 0; i < distinct; ++i)
    is_filled &= own.places[out.row_ids[i] - own.columns.begin] == out.offsets[i + 1];
  return is_filled ? distinct : -1;
}

}  // namespace sl::cpu::SL_ISA
