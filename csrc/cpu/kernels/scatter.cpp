// out[column] += value * upstream[row], in stored order, for one thread's columns.
#include <algorithm>
#include <bit>
#include <cstring>

#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/runs.h"
#include "cpu/kernels/tiles.h"

namespace sl::cpu::SL_ISA {
namespace {

constexpr int kScatterVectors = 8;

// A column outside `columns` gives a place past their end.
template <class Index>
SL_INLINE uint64_t place_of(const Rows& x, int64_t k, Range columns) {
  return static_cast<uint64_t>(column_at<Index>(x, k)) - columns.begin;
}

// Another thread's line must stay in its cache.
template <int kCount, class Index, class T>
SL_INLINE void prefetch_own(const ScatterPlan& plan, int64_t k, Range columns, const T* out,
                            int64_t width, int64_t bytes) {
  if (plan.prefetch_distance == 0) return;
  const int64_t ahead = std::min(k + plan.prefetch_distance, plan.x.nnz() - kCount);
  const auto last = static_cast<uint64_t>(columns.size() - 1);
  SL_UNROLL
  for (int j = 0; j < kCount; ++j) {
    const uint64_t place = std::min(place_of<Index>(plan.x, ahead + j, columns), last);
    prefetch_row(out, static_cast<int64_t>(place), width, bytes);
  }
}

template <class T, class Shape>
SL_INLINE void add_scaled(Shape tile, T* target, T scale, const typename Shape::Sums& row,
                          Sign sign) {
  constexpr int kLast = Shape::kSize - 1;
  const auto value = Shape::spread(scale);
  const auto sum = [&](int i) {
    const auto total = add_term(value, row.v[i], tile.read(target, i));
    return sign == Sign::kBlanks ? unblanked(total) : total;
  };
  const auto last = sum(kLast);  // before the one that it may overlap is written
  SL_UNROLL
  for (int i = 0; i < kLast; ++i) tile.write(target, i, sum(i));
  tile.write(target, kLast, last);
}

// Returns the first entry that `add` refused.
template <class Shape, class Add>
SL_INLINE int64_t add_run(Range entries, const Add& add) {
  int64_t k = entries.begin;
  if constexpr (Shape::kSize <= 2) {
    while (k + 4 <= entries.end && add(k, Count<4>{})) k += 4;
  }
  while (k < entries.end && add(k, Count<1>{})) ++k;
  return k;
}

// Asking the plan at each entry is half of a narrow row's work. A loop that is given its sign does
// not ask, and does not prefetch.
template <class T, class Index, bool kAsks, Sign kSign = Sign::kNone, class Shape>
SL_APART int64_t scatter_tile(const ScatterPlan plan, Range columns, Range outputs, Shape tile) {
  const Rows& x = plan.x;
  const int64_t width = Shape::kElements == 1 ? 1 : plan.out.width;
  T* const out = plan.out.row<T>(0) + outputs.begin;
  const bool is_last_tile = outputs.end == width;
  const bool skips_entries = columns.size() < x.features;
  const Sign sign = kAsks ? plan.sign : kSign;
  typename Shape::Sums upstream;

  // A load may have to wait until each earlier store has its address, so several columns are read
  // before any is used. It adds none unless all are this thread's.
  const auto add = [&]<int kCount>(int64_t k, Count<kCount>) SL_ALWAYS_INLINE {
    uint64_t places[kCount];
    SL_UNROLL
    for (int j = 0; j < kCount; ++j) {
      places[j] = place_of<Index>(x, k + j, columns);
      if (places[j] >= static_cast<uint64_t>(columns.size())) [[unlikely]]
        return false;
    }
    SL_UNROLL
    for (int j = 0; j < kCount; ++j) {
      if (sign == Sign::kMarks) plan.mark(places[j]);
      add_scaled(tile, out + places[j] * width, x.values.as<T>()[k + j], upstream, sign);
    }
    if constexpr (kAsks)
      prefetch_own<kCount, Index>(plan, k, columns, out, width, Shape::kElements * sizeof(T));
    return true;
  };

  int64_t added = 0;
  for (int64_t row = 0; row < x.count; ++row) {
    if (skips_entries) prefetch_entries<T>(x, plan.next[std::min(row + 2, x.count - 1)]);
    SL_UNROLL
    for (int i = 0; i < Shape::kSize; ++i)
      upstream.v[i] = tile.read(plan.upstream.row<T>(row) + outputs.begin, i);
    const int64_t k = add_run<Shape>({plan.next[row], x.offsets[row + 1]}, add);
    added += k - plan.next[row];
    if (is_last_tile) plan.next[row] = static_cast<int32_t>(k);
  }
  return added;
}

template <class T, class Index, class Shape>
int64_t scatter_as_planned(const ScatterPlan& plan, Range columns, Range outputs, Shape tile) {
  if constexpr (Shape::kSize <= 2) {
    if (plan.sign == Sign::kBlanks)
      return scatter_tile<T, Index, false, Sign::kBlanks>(plan, columns, outputs, tile);
    if (plan.sign == Sign::kMarks)
      return scatter_tile<T, Index, false, Sign::kMarks>(plan, columns, outputs, tile);
    if (plan.prefetch_distance == 0)
      return scatter_tile<T, Index, false>(plan, columns, outputs, tile);
  }
  return scatter_tile<T, Index, true>(plan, columns, outputs, tile);
}

// A search of a long row would wait for line after line, often from another core. But a column is
// about as far along in each row, so the first rows tell which few lines to fetch for the others.
template <class Index>
void find_first_entries(const Rows& x, int64_t column, int32_t* starts) {
  constexpr int64_t kWindow = 64;
  constexpr int64_t kRowsAhead = 8;
  const auto* indices = x.indices.as<Index>();
  const auto whole = [&](int64_t row) { return Range{x.offsets[row], x.offsets[row + 1]}; };
  const int64_t searched = x.nnz() > kWindow * x.count ? std::min(kRowsAhead, x.count) : x.count;
  int64_t before = 0;
  for (int64_t row = 0; row < searched; ++row) {
    starts[row] = static_cast<int32_t>(first_entry_from(indices, whole(row), column));
    before += starts[row] - x.offsets[row];
  }

  const int64_t share = (before << 16) / std::max(x.offsets[searched], 1);
  const auto window = [&](Range all) {
    const int64_t guess = all.begin + (all.size() * share >> 16);
    return Range{std::max(guess - kWindow / 2, all.begin), std::min(guess + kWindow / 2, all.end)};
  };
  for (int64_t row = searched; row < x.count; ++row) {
    const Range later = window(whole(std::min(row + kRowsAhead, x.count - 1)));
    SL_UNROLL
    for (int64_t k = 0; k <= kWindow; k += kCacheLine / sizeof(Index))
      prefetch(row_address(indices, std::min(later.begin + k, later.end), 1));
    const Range all = whole(row);
    const Range likely = window(all);
    int64_t start = first_entry_from(indices, likely, column);
    if ((start == likely.begin && start != all.begin) || (start == likely.end && start != all.end))
      start = first_entry_from(indices, all, column);
    starts[row] = static_cast<int32_t>(start);
  }
}

}  // namespace

int64_t scatter(const ScatterPlan& plan, Range columns) {
  return with_sum_type(plan.out.type, [&]<class T>(T) {
    const Stretches<T, kScatterVectors> tiles({0, plan.out.width});
    int64_t added = 0;
    for (int64_t i = 0; i < tiles.count(); ++i) {
      added = with_tile<T, kScatterVectors>(tiles[i].size(), [&]<class Shape>(Shape tile) {
        return with_index_for<Shape>(plan.x, [&]<class Index>(Index) {
          return scatter_as_planned<T, Index>(plan, columns, tiles[i], tile);
        });
      });
    }
    return added;
  });
}

// Turns each byte into a bit, and returns how many are set.
int64_t pack_marks(const uint8_t* marks, int64_t words, uint64_t* bits) {
  int64_t count = 0;
  for (int64_t word = 0; word < words; ++word)
    count += std::popcount(bits[word] = top_bits(marks + 64 * word));
  return count;
}

// Lists the marked columns. It may write eight more.
void list_marks(const uint64_t* marks, Range columns, int64_t* marked) {
  for (int64_t first = columns.begin; first < columns.end; first += 64) {
    uint64_t word = *marks++;
    int64_t* next = marked;
    marked += std::popcount(word);
    do {  // most words then take one turn, which the processor foresees
      SL_UNROLL
      for (int i = 0; i < 8; ++i, word &= word - 1)
        *next++ = first + std::countr_zero(word | uint64_t{1} << 63);  // GCC would test for zero
    } while (word != 0);
  }
}

void find_runs(const Rows& x, int64_t column, int32_t* starts) {
  if (column == 0) {
    std::copy_n(x.offsets, x.count, starts);
    return;
  }
  with_index_type(x.indices.type,
                  [&]<class Index>(Index) { find_first_entries<Index>(x, column, starts); });
}

// Every descent must be at the start of a row.
bool do_columns_ascend(const Rows& x, Range rows) {
  return with_index_type(x.indices.type, [&]<class Index>(Index) {
    const auto* indices = x.indices.as<Index>();
    const int64_t first = x.offsets[rows.begin];
    int32_t descents = 0;
    for (int64_t k = first + 1, end = x.offsets[rows.end]; k < end; ++k)
      descents += static_cast<int32_t>(indices[k] < indices[k - 1]);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      if (const int64_t k = x.offsets[row]; k > first && k < x.offsets[row + 1])
        descents -= static_cast<int32_t>(indices[k] < indices[k - 1]);
    }
    return descents == 0;
  });
}

void zero_rows(const Matrix& out, Range rows, bool streams) {
  if (rows.size() * out.width == 0) return;
  auto* next = static_cast<std::byte*>(out.data) + rows.begin * out.row_bytes();
  std::byte* const end = next + rows.size() * out.row_bytes();
  if (streams && end - next > 2 * kCacheLine) {
    const uintptr_t to_a_line = -reinterpret_cast<uintptr_t>(next) % kCacheLine;
    std::memset(next, 0, to_a_line);
    for (next += to_a_line; end - next >= kCacheLine; next += sizeof(Floats))
      stream(reinterpret_cast<float*>(next), Floats{});
    finish_streaming();
  }
  std::memset(next, 0, end - next);
}

// It also clears their marks, up to a multiple of 64.
void start_sums(const ScatterPlan& plan, int64_t rows) {
  if (plan.sign == Sign::kMarks) std::fill_n(plan.marks, 64 * ceil_div(rows, 64), 0);
  if (plan.sign != Sign::kBlanks) return zero_rows(plan.out, {0, rows}, false);
  with_sum_type(plan.out.type, [&]<class T>(T) {
    std::fill_n(plan.out.row<T>(0), rows * plan.out.width, static_cast<T>(kBlank));
  });
}

// Moves the first rows of `staged` to these of `out`, past the caches, and leaves zeros behind.
void stream_rows(const Matrix& staged, const Matrix& out, Range rows) {
  auto* const source = static_cast<std::byte*>(staged.data);
  auto* const target = static_cast<std::byte*>(out.data) + rows.begin * out.row_bytes();
  const int64_t bytes = rows.size() * out.row_bytes();
  const auto move = [&](int64_t at, int64_t count) {
    std::memcpy(target + at, source + at, count);
    std::memset(source + at, 0, count);
  };
  const auto to_a_line = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(target) % kCacheLine);
  int64_t at = std::min(to_a_line, bytes);
  move(0, at);
  for (const int64_t end = at + (bytes - at) / kCacheLine * kCacheLine; at < end;
       at += sizeof(Floats)) {
    Floats part;
    std::memcpy(&part, source + at, sizeof part);
    std::memset(source + at, 0, sizeof part);
    stream(reinterpret_cast<float*>(target + at), part);
  }
  move(at, bytes - at);
  finish_streaming();
}

}  // namespace sl::cpu::SL_ISA
