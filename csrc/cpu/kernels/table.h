// The boundary between planning, compiled once, and the kernels, compiled per instruction set.
// A kernel does one thread's share: it neither allocates nor throws. One that returns a bool
// returns false, with its output unfinished, on meeting an index that is out of range.
#pragma once

#include <atomic>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "core/operations.h"
#include "cpu/base/system.h"
#include "cpu/plan.h"
#include "cpu/rows.h"

namespace sl::cpu {

struct ForwardPlan {
  Rows x;
  Matrix weight;
  Matrix bias;
  Matrix out;
  double alpha = 1;
  double beta = 1;
  const int32_t* out_rows = nullptr;  // where each row's result goes, if not to the same row
  Method method = Method::kRows;
  int64_t prefetch_distance = 0;  // in entries
  // No greater. If not 0, rows come to the L2 cache first, and from this far ahead to the L1.
  int64_t second_distance = 0;
  bool streams = false;  // only if the output's rows are whole cache lines
};

// A block of columns for a group of rows, which have come through the blocks before it.
struct ColumnBlock {
  Range group;
  int64_t end;      // of the columns
  Range fetched;    // the columns whose weights are prefetched meanwhile
  std::byte* sums;  // of each row, so far
  int64_t row_bytes;
  std::atomic<int32_t>* next;  // in each row, the first entry that is not in its sums
};

// A sum with no terms. No other is minus zero, if zero is added after each term.
inline constexpr double kBlank = -0.0;

template <class T>
SL_INLINE bool is_blank(T sum) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  return sl::bit_cast<Bits>(sum) == sl::bit_cast<Bits>(static_cast<T>(kBlank));
}

struct ScatterPlan {
  Rows x;
  Matrix upstream;
  Matrix out;     // its first row is for the first of the columns that a kernel is given
  int32_t* next;  // in each row, the entry that this thread has come to
  int64_t prefetch_distance;
  Sign sign = Sign::kNone;
  // For kMarks, a byte for each row of `out`. With bits, each entry would wait for the store of the
  // one before.
  uint8_t* marks = nullptr;

  SL_INLINE void mark(uint64_t row) const { marks[row] = UINT8_MAX; }
};

// Rows whose stamps share a cache line are caught up by one thread.
inline constexpr int kRowsTogetherShift = 4;

struct ValuesGradientPlan {
  Rows x;
  Matrix upstream;
  Matrix weight;
  Array bias;
  Array out;
  double alpha;
  int64_t prefetch_distance;
};

template <class T>
struct Entry {
  int32_t column;
  int32_t row;
  T value;
};

// The positions in a bucket that one thread has yet to fill.
struct Room {
  int32_t next;
  int32_t end;
};

// An entry belongs to bucket number column >> shift.
struct Distribution {
  Rows x;
  int shift;
  Room* rooms;
  void* entries;
};

struct Bucket {
  int64_t number;
  Type type;
  const void* entries;
  int64_t size;
  int32_t* slots;    // for each entry, the position of its column in `columns`
  int32_t* columns;  // distinct and ascending
  int64_t distinct;
  int32_t entries_before;  // in earlier buckets
  int32_t distinct_before;
};

struct BucketSums {
  Matrix upstream;
  double alpha;
  Matrix out;
  bool is_dense;  // whether `out` has a row for every feature, or for every distinct column
  void* scratch;  // kNarrowSumBytes for each column
};

// One thread's columns.
struct ColumnRange {
  Rows x;
  Range columns;
  bool is_first;
  bool is_last;
  Range* runs;            // its entries in each row
  uint64_t* marks;        // a bit for each of its columns
  int32_t* marks_before;  // in earlier words

  SL_INLINE void mark(int64_t column) const {
    const uint64_t bit = column - columns.begin;
    marks[bit / 64] |= uint64_t{1} << (bit % 64);
  }

  // The number of marks before the column's own, or -1 if it has none.
  SL_INLINE int64_t slot_of(int64_t column) const {
    const uint64_t bit = column - columns.begin;
    const uint64_t up_to_its_mark = marks[bit / 64] << (~bit % 64);
    if (up_to_its_mark >> 63 == 0) [[unlikely]]
      return -1;
    return marks_before[bit / 64] + std::popcount(up_to_its_mark) - 1;
  }
};

struct RangeSums {
  Matrix upstream;
  double alpha;
  RowSparse out;
  Range slots;    // the rows of `out` that are this thread's
  void* scratch;  // kRangeSumBytes for each
};

// One thread's columns. Each array but the table has room for the whole batch, and spare entries.
struct HashedSums {
  static constexpr int64_t kSpareEntries = 16;

  struct Counts {
    int64_t entries;
    int64_t distinct;
  };

  SL_INLINE static uint64_t cells_for(int64_t entries) {
    return uint64_t{4} << std::bit_width(static_cast<uint64_t>(entries));
  }

  Rows x;
  Matrix upstream;
  Range columns;
  int64_t* row_ids;  // these two are the result
  float* sums;
  int32_t* places;
  float* values;
  int32_t* rows;
  uint16_t* slots;
  uint16_t* waiting;
  uint16_t* table;
};

struct BlockOfRuns {
  Rows x;
  Range columns;
  int32_t* next;    // in each row, the entry that this thread has come to
  int32_t* ends;    // in each row, the end of its run
  int32_t* places;  // a number for each of the columns
};

// Entries by column: the distinct columns, where each one's begin, and their rows and values.
struct Transpose {
  int64_t* row_ids;
  int32_t* offsets;
  int32_t* rows;
  void* values;
};

struct UpdatePlan : Update {
  // If it is not negative, the gradient's values lie as the weight's rows do, from this one on.
  int64_t first_row = -1;
  // If given, each row is summed from these, and the gradient's values are room for just one.
  const Transpose* columns = nullptr;
  const FlushDenormals* flush = nullptr;
  bool has_blanks = false;  // an element whose gradient is kBlank is left alone
  bool ascends = true;      // the row ids do. They must for an update of every row

  // Whether the gradient's rows are the weight's, so that their ids need not be read.
  SL_INLINE bool is_dense() const { return ascends && has_every_row(); }
};

// Denormal numbers are slow, so a drift's number of less than this size becomes zero.
inline constexpr double kTinyDrift = 1e-150;

// The entries of a History whose momentum still moves the weight, as an array for each number.
// Each array has room for whole vectors.
struct MovingDrifts {
  int64_t count;
  double* weight;  // these three are what is left of each
  double* first;
  double* second;
  double* origin;
  double* moments[5];  // sums of weight * (log(e) - origin)^k over the missed steps
  double* pull[2];
  double* eps[2];
  double* errors;
};

// Each kernel's name, result and parameters.
#define SL_EACH_KERNEL(X)                                                                     \
  X(is_counting, bool, const int32_t* numbers, int64_t count)                                 \
  X(copy_offsets, bool, const Array& offsets, int64_t nnz, int32_t* copy)                     \
  X(indices_in_range, bool, const Array& indices, Range entries, int64_t features)            \
  X(do_columns_ascend, bool, const Rows& x, Range rows)                                       \
  X(forward, bool, const ForwardPlan& plan, Range rows, Range outputs)                        \
  X(forward_block, bool, const ForwardPlan& plan, const ColumnBlock& block, Range rows,       \
    Range slice)                                                                              \
  X(zero_rows, void, const Matrix& out, Range rows, bool streams)                             \
  X(start_sums, void, const ScatterPlan& plan, int64_t rows)                                  \
  X(stream_rows, void, const Matrix& staged, const Matrix& out, Range rows)                   \
  X(find_runs, void, const Rows& x, int64_t column, int32_t* starts)                          \
  X(scatter, int64_t, const ScatterPlan& plan, Range columns)                                 \
  X(sieve, int64_t, const ScatterPlan& plan, Range columns)                                   \
  X(pack_marks, int64_t, const uint8_t* marks, int64_t words, uint64_t* bits)                 \
  X(list_marks, void, const uint64_t* marks, Range columns, int64_t* marked)                  \
  X(values_gradient, bool, const ValuesGradientPlan& plan, Range entries)                     \
  X(sum_rows, void, const Matrix& matrix, Range rows, Range columns, double zero, void* sums) \
  X(count_by_bucket, bool, const Distribution& given, Range entries)                          \
  X(move_to_buckets, bool, const Distribution& plan, Range entries)                           \
  X(rank, int64_t, const Bucket& bucket, int shift)                                           \
  X(sum_bucket, void, const BucketSums& plan, const Bucket& bucket)                           \
  X(mark_range, int64_t, const ColumnRange& own)                                              \
  X(mark_sieved_range, int64_t, const ColumnRange& given)                                     \
  X(count_marks, int64_t, const ColumnRange& own)                                             \
  X(sum_sieved_range, int64_t, const ColumnRange& own, const RangeSums& plan)                 \
  X(sum_range, int64_t, const ColumnRange& own, const RangeSums& plan)                        \
  X(sum_by_hash, HashedSums::Counts, const HashedSums& plan)                                  \
  X(count_runs, int64_t, const BlockOfRuns& own)                                              \
  X(transpose_runs, int64_t, const BlockOfRuns& own, const Transpose& out)                    \
  X(update, void, const UpdatePlan& op, Range part)                                           \
  X(catch_up, void, const CatchUp& op, uint32_t factor, int part, int parts)                  \
  X(advance_drifts, void, const MovingDrifts& given, const Adam<double>& rule)                \
  X(scale_drifts, void, Drift<double>* drifts, int64_t count, const Drift<double>& factors)

struct Kernels {
  int64_t vector_bytes;
#define SL_POINTER(name, result, ...) result (*name)(__VA_ARGS__);  // NOLINT(*-macro-parentheses)
  SL_EACH_KERNEL(SL_POINTER)
#undef SL_POINTER
};

// The kernels of the instruction set in use.
const Kernels& kernels();

// The same, but AVX2's in place of AVX-512's.
const Kernels& kernels_with_short_vectors();

}  // namespace sl::cpu
