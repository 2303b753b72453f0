// From a problem and a machine to a strategy. These functions read no weights, and change nothing.
//
// No strategy that the machine can influence changes the order of a sum.
#pragma once

#include <cstdint>

#include "cpu/base/threads.h"
#include "cpu/context.h"
#include "cpu/rows.h"

namespace sl::cpu {

// For an update or a catch-up of that many rows.
int threads_for_rows(int64_t rows, const Matrix& weight, int threads);

struct ForwardStrategy {
  int threads = 1;
  int64_t slices = 1;             // of the width; the threads of a slice share out the rows
  int64_t block_columns = 0;      // columns to take at a time; 0 for all
  int64_t prefetch_distance = 0;  // entries between a prefetch and its use; 0 for none
  bool prefetches_output = false;
  bool sweeps = false;          // read a wide weight row from end to end
  bool bypasses_cache = false;  // a sweep may, if the output's rows are whole cache lines
};

// The width must not be 0.
ForwardStrategy plan_forward(const Rows& x, const Matrix& weight, const Matrix& out,
                             const Context& context);

// The scatter takes float32 or float64 rows of 1 to this many bytes.
inline constexpr int64_t kScatterRowBytes = 64;
// sum_bucket takes rows whose sums need at most this many bytes.
inline constexpr int64_t kNarrowSumBytes = 128;
// sum_range takes rows whose sums need at most this many bytes.
inline constexpr int64_t kRangeSumBytes = 64;
// A bitmap of one bucket's columns must fit on the stack.
inline constexpr int kMostBitmapShift = 18;

enum class Summing : uint8_t {
  kScatter,     // into the dense gradient, where each thread owns a range of columns
  kInBuckets,   // a bucket of columns at a time, in the cache
  kTransposed,  // by the forward kernel, on the transposed buckets
};

struct WeightGradientStrategy {
  Summing summing;
  int threads;
};

WeightGradientStrategy plan_weight_gradient(const Rows& x, const Matrix& upstream, double alpha,
                                            bool is_dense, const Context& context);

// Whether to try a row-sparse gradient in ranges of columns first. Its sums have the same bits.
bool sums_in_ranges(const Rows& x, const Matrix& upstream, int threads, int64_t cache_bytes);

// How many low bits of a column stay within its bucket.
int plan_bucket_shift(const Rows& x);

// Whether a bucket's distinct columns are found with a bitmap, or by sorting.
bool ranks_with_bitmap(int shift, int64_t entries);

}  // namespace sl::cpu
