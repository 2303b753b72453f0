#include "cpu/plan.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace sl::cpu {
namespace {

// About how much of a weight row one tile holds.
int64_t tile_bytes(const Matrix& weight) {
  return std::clamp(weight.row_bytes(), kCacheLine, 8 * kCacheLine);
}

// Far enough ahead to keep memory busy, near enough for the lines to wait in the core's cache.
int64_t prefetch_distance(int64_t bytes_an_entry) {
  constexpr int64_t kBytesInFlight = 32 << 10;
  return std::clamp<int64_t>(kBytesInFlight / bytes_an_entry, 8, 256);
}

// How many columns a block needs to repay saving and restoring a row's sums, or 0 if no block
// that stays in the core's cache does, or its weights would be used too seldom.
int64_t block_columns(const Rows& x, const Matrix& weight, int64_t cache_bytes) {
  constexpr int64_t kLeastUses = 2;
  constexpr int64_t kLeastEntries = 6;  // of a row, in a block
  constexpr int64_t kEnoughEntries = 14;
  constexpr int64_t kLeastBytes = 32 << 10;
  if (x.nnz() < kLeastUses * x.features) return 0;
  const int64_t columns_an_entry = ceil_div(x.count * x.features, x.nnz());
  const int64_t most = cache_bytes / 4 / tile_bytes(weight);
  if (columns_an_entry * kLeastEntries > most) return 0;
  const int64_t wanted = std::min(columns_an_entry * kEnoughEntries, most);
  return std::max(wanted, kLeastBytes / tile_bytes(weight));
}

// Such an output would only push the weight out of the shared cache before its reader came.
bool is_worth_streaming(int64_t rows, const Matrix& out, int64_t cache_bytes) {
  const int64_t row_bytes = out.row_bytes();
  return rows * row_bytes > 16 * cache_bytes && row_bytes % kCacheLine == 0 &&
         reinterpret_cast<uintptr_t>(out.data) % kCacheLine == 0;
}

// Threads mostly share out the rows. They share out the width where each can then keep its own
// weights in its cache, or where one row is much of the work.
int64_t slices_of_width(const Rows& x, const Matrix& out, bool takes_blocks, int threads) {
  constexpr int64_t kLeastSliceBytes = 3 * kCacheLine;
  const auto has_a_long_row = [&] {
    for (int64_t part = 0; part < threads; ++part) {
      const Range rows = rows_of_part(x, part, threads);
      if (x.offsets[rows.end] - x.offsets[rows.begin] > x.nnz() / threads * 3 / 2) return true;
    }
    return false;
  };
  if (threads == 1 || (!takes_blocks && !has_a_long_row())) return 1;
  int64_t slices = std::clamp<int64_t>(out.row_bytes() / kLeastSliceBytes, 1, threads);
  while (threads % slices != 0) --slices;
  return slices;
}

}  // namespace

int threads_for_rows(int64_t rows, const Matrix& weight, int threads) {
  // A row is read and written in the weight and in up to three moments.
  constexpr int64_t kLinesPerLineOfWeight = 6;
  return threads_for(rows * ceil_div(weight.row_bytes(), kCacheLine) * kLinesPerLineOfWeight,
                     threads);
}

ForwardStrategy plan_forward(const Rows& x, const Matrix& weight, const Matrix& out,
                             const Context& context) {
  ForwardStrategy plan;
  plan.threads = threads_for(cost(x) * ceil_div(out.row_bytes(), kCacheLine), context.threads);
  if (weight.bytes() > context.cache_bytes) {
    if (is_real(weight.type)) plan.block_columns = block_columns(x, weight, context.cache_bytes);
    plan.prefetch_distance = prefetch_distance(out.row_bytes());  // int8 rows take as long to sum
  }
  plan.bypasses_cache = is_worth_streaming(x.count, out, context.cache_bytes);
  plan.sweeps = plan.block_columns == 0 && (plan.prefetch_distance > 0 || plan.bypasses_cache);
  plan.prefetches_output = x.count * out.row_bytes() > plan.threads * context.cache_bytes;
  plan.slices = slices_of_width(x, out, plan.block_columns > 0, plan.threads);
  return plan;
}

WeightGradientStrategy plan_weight_gradient(const Rows& x, const Matrix& upstream, double alpha,
                                            bool is_dense, const Context& context) {
  const int threads = threads_for(x.nnz(), context.threads);
  const int64_t sum_bytes = upstream.width * size_of(sum_type(upstream.type));
  // The scatter sums in the output, which rules out 16-bit types and scaling afterwards.
  const bool can_sum_in_output = is_dense && upstream.type == sum_type(upstream.type) && alpha == 1;
  if (can_sum_in_output && sum_bytes > 0 && sum_bytes <= kScatterRowBytes) {
    // Every thread reads every entry, so more threads help only with cache misses and page faults.
    return {Summing::kScatter, x.features * sum_bytes > context.cache_bytes ? threads : 1};
  }
  return {sum_bytes <= kNarrowSumBytes ? Summing::kInBuckets : Summing::kTransposed, threads};
}

bool sums_in_ranges(const Rows& x, const Matrix& upstream, int threads, int64_t cache_bytes) {
  constexpr int64_t kLeastEntriesInARun = 4;
  constexpr int64_t kVectorBytes = 32;
  const int64_t sum_bytes = upstream.width * size_of(sum_type(upstream.type));
  if (x.nnz() == 0 || sum_bytes == 0 || sum_bytes > kRangeSumBytes) return false;
  if (threads > 1 && x.nnz() < kLeastEntriesInARun * threads * x.count) return false;
  // The bitmap must not outweigh the entries, and the sums should stay in the core's cache. About
  // half of the entries repeat a column.
  const int64_t padded =
      upstream.width == 1 ? sum_bytes : ceil_div(sum_bytes, kVectorBytes) * kVectorBytes;
  const int64_t sums = std::min(x.nnz() / 2, x.features) * padded;
  return x.features / 64 <= x.nnz() && sums / threads <= cache_bytes;
}

int plan_bucket_shift(const Rows& x) {
  constexpr int64_t kEntriesInABucket = 1024;
  constexpr int64_t kLeastEntriesInABucket = 16;
  constexpr int64_t kMostBuckets = 1024;  // each is a stream of writes, which needs a cached line
  const int64_t for_bitmaps = std::min(ceil_div(x.features, int64_t{1} << kMostBitmapShift),
                                       x.nnz() / kLeastEntriesInABucket);
  const int64_t wanted =
      std::clamp<int64_t>(std::max(x.nnz() / kEntriesInABucket, for_bitmaps), 1, kMostBuckets);
  int shift = 0;
  while (x.features > wanted << shift) ++shift;
  return shift;
}

bool ranks_with_bitmap(int shift, int64_t entries) {
  constexpr int64_t kMostBitsPerEntry = 2048;
  return shift <= kMostBitmapShift && int64_t{1} << shift <= kMostBitsPerEntry * entries;
}

}  // namespace sl::cpu
