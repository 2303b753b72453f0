// The boundary between planning, compiled once, and the kernels, compiled per instruction set.
// A kernel does one thread's share: it neither allocates nor throws. One that returns a bool
// returns false, with its output unfinished, on meeting an index that is out of range.
#pragma once

#include <cstdint>

#include "core/update.h"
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
  int64_t block_columns = 0;          // columns to take at a time; 0 for all
  int64_t prefetch_distance = 0;      // entries between a prefetch and its use; 0 for none
  bool long_runs = false;  // read several tiles of a weight row in one pass over the batch
};

// The scatter takes float32 or float64 rows of 1 to this many bytes.
inline constexpr int64_t kScatterRowBytes = 64;

struct ScatterPlan {
  Rows x;
  Range rows;
  Matrix upstream;
  Matrix out;  // its rows may be padded
};

struct ValuesGradientPlan {
  Rows x;
  Matrix upstream;
  Matrix weight;
  Array out;
  double alpha;
};

// A set of numbers as a bitmap, with the count of its members in the words before each word.
struct RankedBits {
  const uint64_t* words;
  const int32_t* members_before;
};

struct Kernels {
  bool (*copy_offsets)(const Array& offsets, int64_t nnz, int32_t* copy);
  bool (*copy_indices)(const Array& indices, int64_t features, int32_t* copy);
  bool (*indices_in_range)(const Array& indices, Range entries, int64_t features);
  bool (*forward)(const ForwardPlan& plan, Range rows);
  bool (*scatter)(const ScatterPlan& plan, Range columns);
  bool (*values_gradient)(const ValuesGradientPlan& plan, Range entries);
  void (*sum_rows)(const Matrix& matrix, Range rows, void* sums);
  int64_t (*count_members)(const uint64_t* words, int64_t size, int32_t* members_before);
  void (*list_members)(RankedBits set, Range words, int32_t* members);
  void (*rank)(RankedBits set, int32_t* keys, Range entries);
  void (*update)(const Update& op, Range part);
  void (*catch_up)(const CatchUp& op, Range entries);
};

// The kernels of the instruction set in use.
const Kernels& kernels();

}  // namespace sl::cpu
