// The boundary between planning, compiled once, and the kernels, compiled per instruction set.
// A kernel does one thread's share: it neither allocates nor throws. One that returns a bool
// returns false, with its output unfinished, on meeting an index that is out of range.
#pragma once

#include <cstdint>

#include "core/operations.h"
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
  ForwardStrategy strategy{};

  SL_INLINE int64_t out_row(int64_t row) const { return out_rows != nullptr ? out_rows[row] : row; }
};

struct ScatterPlan {
  Rows x;
  Matrix upstream;
  Matrix out;
};

struct ValuesGradientPlan {
  Rows x;
  Matrix upstream;
  Matrix weight;
  Array bias;
  Array out;
  double alpha;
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
};

struct RangeSums {
  Matrix upstream;
  double alpha;
  RowSparse out;
  Range slots;    // the rows of `out` that are this thread's
  void* scratch;  // kRangeSumBytes for each
};

struct Kernels {
  bool (*copy_offsets)(const Array& offsets, int64_t nnz, int32_t* copy);
  bool (*indices_in_range)(const Array& indices, Range entries, int64_t features);
  bool (*forward)(const ForwardPlan& plan, Range rows, Range outputs);
  bool (*scatter)(const ScatterPlan& plan, Range columns);
  bool (*values_gradient)(const ValuesGradientPlan& plan, Range entries);
  void (*sum_rows)(const Matrix& matrix, Range rows, void* sums);
  bool (*count_by_bucket)(const Distribution& plan, Range entries);
  bool (*move_to_buckets)(const Distribution& plan, Range entries);
  int64_t (*rank)(const Bucket& bucket, int shift);
  void (*sum_bucket)(const BucketSums& plan, const Bucket& bucket);
  int64_t (*mark_range)(const ColumnRange& own);
  bool (*sum_range)(const ColumnRange& own, const RangeSums& plan);
  void (*update)(const Update& op, Range part);
  void (*catch_up)(const CatchUp& op, Range entries);
};

// The kernels of the instruction set in use.
const Kernels& kernels();

}  // namespace sl::cpu
