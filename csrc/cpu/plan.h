// From a problem and a machine to the strategies that are worth trying, and a first guess among
// them. These functions read no weights, and change nothing.
#pragma once

#include <cstdint>

#include "cpu/base/threads.h"
#include "cpu/context.h"
#include "cpu/rows.h"
#include "cpu/tuner.h"

namespace sl::cpu {

// The forward kernel may interleave several sums of a row this narrow, so no other can stand in.
inline constexpr int64_t kInterleavedSumBytes = 64;
// sum_bucket takes rows whose sums need at most this many bytes.
inline constexpr int64_t kNarrowSumBytes = 128;
// sum_range takes rows whose sums need at most this many bytes.
inline constexpr int64_t kRangeSumBytes = 64;
// sieve takes rows of at most this many bytes.
inline constexpr int64_t kSievedBytes = 64;
// A long vector crosses cache lines and has more lanes to add up, which a dot product of fewer
// bytes cannot repay.
inline constexpr int64_t kLeastLongDotBytes = 256;
// A block of the forward pass has at most this many bytes of each row of the weight.
inline constexpr int64_t kWidestBlockBytes = 1024;
// A bitmap of one bucket's columns must fit on the stack.
inline constexpr int kMostBitmapShift = 18;

// The width must not be 0.
Plan plan_forward(const Rows& x, const Matrix& weight, const Matrix& out, const Context& context);
Plan plan_weight_gradient(const Rows& x, const Matrix& upstream, double alpha,
                          const Context& context);
Plan plan_sparse_weight_gradient(const Rows& x, const Matrix& upstream, double alpha,
                                 const Context& context);
Plan plan_values_gradient(const Rows& x, const Matrix& weight, const Context& context);
Plan plan_update(const Rows& x, const Matrix& upstream, bool every_row, const Context& context);

inline int threads_of(const Strategy& strategy, const Context& context) {
  return strategy.is_parallel ? context.threads : 1;
}

// In vectors. For float32 it takes half of the registers or more. With AVX2 it spills two sums,
// which costs less than a second pass over the row. Each size is compiled apart.
constexpr int widest_tile(bool is_float32, int64_t vector_bytes) {
  if (!is_float32) return 8;
  return vector_bytes >= 32 ? 16 : 12;
}

// As much of a row as the forward pass sums in registers at once.
inline int64_t widest_tile_bytes(Type type, const Context& context) {
  const int64_t lanes = context.vector_bytes / size_of(sum_type(type));
  return widest_tile(type == Type::kFloat32, context.vector_bytes) * lanes * size_of(type);
}

// More than one only for Method::kParts. It depends on nothing but sizes and the type, so every
// form of a gradient has the same bits, on any number of threads.
int64_t parts_of_sum(const Rows& x, const Matrix& upstream);

// How a scatter tells the rows that it has touched: by a byte for each, or by sums that start
// blank.
enum class Sign : uint8_t { kNone, kMarks, kBlanks };

bool are_blanks_cheaper(const Rows& x, const Matrix& upstream, const Context& context);

bool can_be_sieved(const Rows& x, const Matrix& upstream);

// In entries, for rows of this many bytes. It is 0 for no prefetching.
int64_t prefetch_distance(const Strategy& strategy, int64_t row_bytes);

// Where the forward pass asks for a row again, or else 0.
int64_t second_distance(const Strategy& strategy, int64_t row_bytes);

int64_t columns_in_a_block(const Strategy& strategy, int64_t row_bytes, const Context& context);

int64_t columns_in_a_transpose(const Strategy& strategy, const Rows& x, int threads);

// How many rows of a gradient are summed before they are streamed out.
int64_t rows_in_a_chunk(const Strategy& strategy, int64_t row_bytes);

// A thread that is done takes buckets from the others. Each is large enough to repay the asking.
int64_t least_buckets(int64_t cache_lines, int threads);

// Into how many slices the forward pass cuts the width.
int64_t slices_of_width(const Rows& x, const Matrix& out, Method method, int threads);

// The slices of some outputs meet at cache lines.
Range slice_of(Range outputs, Type type, int64_t slice, int64_t slices);

// For an update or a catch-up of that many rows.
int64_t lines_of_stepping(int64_t rows, const Matrix& weight);

// How many low bits of a column stay within its bucket.
int plan_bucket_shift(const Rows& x, int64_t least = 1);

// Whether a bucket's distinct columns are found with a bitmap, or by sorting.
bool ranks_with_bitmap(int shift, int64_t entries);

}  // namespace sl::cpu
