#include "cpu/plan.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/arithmetic.h"

namespace sl::cpu {
namespace {

// Memory gives a shorter stretch of a row more slowly, which outweighs what a slice saves.
constexpr int64_t kLeastFetchedSliceBytes = 8 * kCacheLine;

int scale_of(int64_t size) { return static_cast<int>(std::bit_width(static_cast<uint64_t>(size))); }

int64_t sum_bytes(const Matrix& dense) { return dense.width * size_of(sum_type(dense.type)); }

int64_t lines_of(const Rows& x, int64_t row_bytes) {
  return cost(x) * ceil_div(row_bytes, kCacheLine);
}

// Both threadings are tried only near the size at which they change places.
Plan plan_of(Operation operation, const Rows& x, const Matrix& dense, int64_t cache_lines,
             const Context& context) {
  Plan plan{{operation, dense.type, dense.width, scale_of(x.features), scale_of(x.count),
             scale_of(x.nnz()), context.threads},
            {},
            cache_lines};
  plan.candidates.guess.is_parallel = threads_for(cache_lines, context.threads) > 1;
  plan.candidates.tries_threading = threads_for(cache_lines * 4, context.threads) !=
                                    threads_for(cache_lines / 16, context.threads);
  return plan;
}

void offer(Candidates& candidates, Method method, bool is_runnable, bool is_plausible) {
  candidates.runnable.add_if(is_runnable, method);
  candidates.plausible.add_if(is_runnable && is_plausible, method);
}

// The first that is plausible, at its own reach.
void guess_among(Candidates& candidates, std::initializer_list<std::pair<Method, bool>> methods) {
  for (const auto& [method, is_likely] : methods) {
    candidates.guess.method = method;
    candidates.guess.reach = candidates.reach_of(method).value_or(0);
    if (is_likely && candidates.plausible.has(method)) return;
  }
}

// How many entries a row has in a block of columns of the middle size.
int64_t entries_in_a_block(const Rows& x, int64_t row_bytes, const Context& context) {
  const int64_t blocks = ceil_div(x.features, columns_in_a_block({.reach = 2}, row_bytes, context));
  return x.nnz() / std::max<int64_t>(blocks * x.count, 1);
}

// Such an output would only push other data out of the caches before its reader came.
void offer_streaming(Candidates& candidates, int64_t bytes, const Context& context) {
  candidates.tries_streaming = bytes >= 8 * context.cache_bytes;
  candidates.guess.streams = bytes >= 16 * context.cache_bytes;
}

void offer_buckets(Candidates& candidates, const Matrix& upstream, bool is_plausible = true) {
  offer(candidates, Method::kBuckets, sum_bytes(upstream) <= kNarrowSumBytes, is_plausible);
  offer(candidates, Method::kTransposed, sum_bytes(upstream) > kInterleavedSumBytes, is_plausible);
  candidates.reach_of(Method::kTransposed) = 0;
}

// Shorter rows fill no vector, and in longer ones the end of a row costs little.
bool gains_by_sieving(const Rows& x) { return x.nnz() >= 8 * x.count && x.nnz() < 128 * x.count; }

// It sums in the output, which rules out 16-bit types and scaling afterwards.
bool can_scatter(const Matrix& upstream, double alpha) {
  return upstream.type == sum_type(upstream.type) && alpha == 1;
}

// Its entries are numbered in 16 bits, and each thread has room for all of them.
bool can_be_hashed(const Rows& x, const Matrix& upstream, const Context& context) {
  constexpr int64_t kMostEntriesOfAllThreads = 1 << 18;
  return upstream.type == Type::kFloat32 && upstream.row_bytes() <= kNarrowSumBytes &&
         x.nnz() <= UINT16_MAX &&
         int64_t{context.threads} << scale_of(x.nnz()) <= kMostEntriesOfAllThreads;
}

Plan plan_in_parts(Operation operation, const Rows& x, const Matrix& upstream,
                   const Context& context) {
  Plan plan = plan_of(operation, x, upstream, cost(x), context);
  offer(plan.candidates, Method::kParts, true, true);
  guess_among(plan.candidates, {{Method::kParts, true}});
  return plan;
}

// The methods that sum only the touched rows, whatever the number of features.
Plan plan_grouping(const Rows& x, const Matrix& upstream, const Context& context) {
  constexpr int64_t kLeastEntriesInARun = 4;
  const int64_t lines = lines_of(x, upstream.row_bytes());
  Plan plan = plan_of(Operation::kSparseWeightGradient, x, upstream, lines, context);
  Candidates& candidates = plan.candidates;
  const int threads = threads_of(candidates.guess, context);
  const bool has_runs = threads == 1 || can_be_sieved(x, upstream) ||
                        x.nnz() >= kLeastEntriesInARun * threads * x.count;
  // The bitmap must not outweigh the entries, in any batch of these scales.
  const bool is_marked = scale_of(x.features) < scale_of(x.nnz()) + 8;
  offer(candidates, Method::kRanges, is_marked && sum_bytes(upstream) <= kRangeSumBytes, has_runs);
  offer_buckets(candidates, upstream);
  // About half of the entries repeat a column.
  const int64_t sums = std::min(x.nnz() / 2, x.features) * sum_bytes(upstream);
  guess_among(candidates, {{Method::kRanges, sums <= threads * context.cache_bytes},
                           {Method::kBuckets, true},
                           {Method::kTransposed, true}});
  return plan;
}

}  // namespace

Plan plan_forward(const Rows& x, const Matrix& weight, const Matrix& out, const Context& context) {
  Plan plan = plan_of(Operation::kForward, x, weight, lines_of(x, out.row_bytes()), context);
  plan.problem.width = out.width;
  Candidates& candidates = plan.candidates;
  const bool is_wide = is_real(weight.type) && sum_bytes(out) > kInterleavedSumBytes;
  const bool misses = weight.bytes() > context.cache_bytes;
  const int64_t tile_bytes = std::min(out.row_bytes(), kWidestBlockBytes);
  const int64_t in_a_block = entries_in_a_block(x, tile_bytes, context);
  offer(candidates, Method::kRows, true, true);
  offer(candidates, Method::kTwice, true, misses);
  offer(candidates, Method::kSlices, is_wide && out.row_bytes() >= 2 * kLeastFetchedSliceBytes,
        misses && context.threads > 1);
  const bool shares_blocks = misses && x.nnz() > x.features && in_a_block >= 3;
  offer(candidates, Method::kBlocks, is_wide, shares_blocks);
  offer(candidates, Method::kRelay, is_wide, shares_blocks && context.threads > 1);
  // With shorter vectors, a tile takes more instructions, and keeps fewer lines on their way.
  const bool has_short_vectors = context.vector_bytes < kCacheLine;
  offer(candidates, Method::kSweeps, is_wide && out.row_bytes() >= 4 * kCacheLine,
        has_short_vectors && misses && x.nnz() >= 4 * x.count);
  const bool fills_blocks = x.nnz() > 2 * x.features && in_a_block >= 8;
  const bool is_from_memory = weight.bytes() > 32 * context.cache_bytes;
  // The processor itself gets far enough ahead in the few instructions of a narrow row, but only
  // while most are in the cache.
  candidates.reaches.fill(uint8_t{misses && weight.row_bytes() > kCacheLine / 2});
  if (!is_wide && weight.bytes() > 2 * context.cache_bytes) candidates.reach_of(Method::kRows) = 2;
  if (is_from_memory) {
    candidates.reach_of(Method::kRows) = 2;
    candidates.reach_of(Method::kTwice) = has_short_vectors ? 1 : kLongestReach;
    candidates.reach_of(Method::kSlices) = 2;
    // Waiting for memory makes even a small batch worth sharing.
    candidates.guess.is_parallel = threads_for(3 * plan.work, context.threads) > 1;
  }
  const int64_t tiles = ceil_div(out.row_bytes(), widest_tile_bytes(out.type, context));
  const bool asks_twice = is_from_memory && tiles == 1 && weight.row_bytes() > kCacheLine;
  guess_among(candidates,
              {{Method::kTwice, asks_twice && !has_short_vectors},
               {Method::kRelay, fills_blocks && is_from_memory && context.threads % 2 == 0},
               {Method::kBlocks, fills_blocks},
               {Method::kSlices, is_from_memory && tiles == 2 && !has_short_vectors},
               {Method::kSweeps, is_from_memory && tiles > 1},
               {Method::kTwice, asks_twice},
               {Method::kRows, true}});
  offer_streaming(candidates, x.count * out.row_bytes(), context);
  return plan;
}

Plan plan_weight_gradient(const Rows& x, const Matrix& upstream, double alpha,
                          const Context& context) {
  if (alpha == 1 && parts_of_sum(x, upstream) > 1)
    return plan_in_parts(Operation::kWeightGradient, x, upstream, context);
  const int64_t row_bytes = upstream.row_bytes();
  const int64_t bytes = x.features * row_bytes;
  const int64_t lines = lines_of(x, row_bytes) + bytes / (4 * kCacheLine);
  Plan plan = plan_of(Operation::kWeightGradient, x, upstream, lines, context);
  Candidates& candidates = plan.candidates;
  const bool may_scatter = can_scatter(upstream, alpha);
  const bool misses = bytes > context.threads * context.cache_bytes;
  const int64_t in_a_block = entries_in_a_block(x, row_bytes, context);
  offer(candidates, Method::kRows, may_scatter, true);
  // Coming back to a row costs as much as adding several narrow entries.
  offer(candidates, Method::kBlocks, may_scatter,
        bytes > context.cache_bytes && in_a_block >= (row_bytes > kCacheLine ? 2 : 8));
  offer(candidates, Method::kSieves, may_scatter && can_be_sieved(x, upstream), true);
  // A smaller one may still be in the shared cache from the last step. A trial cannot show that
  // after a streamed call, which takes it out, so the contest starts from the cached write.
  constexpr int64_t kSharedCacheBytes = 32 << 20;
  // Moving an entry takes several times as long as adding a narrow row that is cached, so one trial
  // would overspend the contest's budget. With hardly more entries than rows, a scatter reads the
  // upstream gradient once and in order. But unlike a scatter, buckets gain from every thread.
  const bool is_cheap_to_add = row_bytes <= kNarrowSumBytes
                                   ? bytes < kSharedCacheBytes
                                   : bytes <= context.cache_bytes && x.nnz() <= 2 * x.count;
  offer_buckets(candidates, upstream, !may_scatter || !is_cheap_to_add || context.threads > 4);
  if (bytes >= kSharedCacheBytes / 2) offer_streaming(candidates, bytes, context);
  candidates.guess.streams &= bytes >= kSharedCacheBytes;
  const uint8_t reach = misses && row_bytes > kCacheLine ? 2 : 0;
  candidates.reach_of(Method::kRows) = reach;
  candidates.reach_of(Method::kBlocks) = 2;
  candidates.reach_of(Method::kSieves) = uint8_t{misses && row_bytes > 8};
  candidates.reach_of(Method::kTransposed) = candidates.guess.streams ? kLongestReach : reach;
  const bool repeats_wide_rows = misses && row_bytes > kNarrowSumBytes && x.nnz() > 2 * x.features;
  guess_among(candidates, {{Method::kBlocks, row_bytes > kCacheLine && in_a_block >= 8},
                           {Method::kTransposed, candidates.guess.streams},
                           {Method::kSieves, gains_by_sieving(x)},
                           {Method::kRows, !repeats_wide_rows},
                           {Method::kBuckets, true},
                           {Method::kTransposed, true}});
  // Threads that scatter each visit every row.
  if (scatters(candidates.guess.method) && !misses && x.nnz() < 32 * x.count)
    candidates.guess.is_parallel = false;
  // For narrow rows, fetching the batch from another core can take longer than adding it.
  if (!misses && row_bytes <= kSievedBytes && candidates.guess.is_parallel)
    candidates.tries_threading = true;
  return plan;
}

Plan plan_sparse_weight_gradient(const Rows& x, const Matrix& upstream, double alpha,
                                 const Context& context) {
  if (alpha == 1 && parts_of_sum(x, upstream) > 1)
    return plan_in_parts(Operation::kSparseWeightGradient, x, upstream, context);
  Plan plan = plan_grouping(x, upstream, context);
  Candidates& candidates = plan.candidates;
  // It keeps a rank for each feature, and a scatter's sums must stay in the cache.
  const bool has_few_features = scale_of(x.features) <= scale_of(x.nnz());
  offer(candidates, Method::kRows, has_few_features && can_scatter(upstream, alpha),
        x.features * upstream.row_bytes() <= context.cache_bytes);
  if (candidates.plausible.has(Method::kRows) && x.nnz() <= 2 * x.count) {
    candidates.tries_threading |= candidates.guess.is_parallel;
    candidates.guess = {.method = Method::kRows, .is_parallel = false};
  }
  return plan;
}

Plan plan_values_gradient(const Rows& x, const Matrix& weight, const Context& context) {
  const int64_t lines = lines_of(x, weight.row_bytes());
  Plan plan = plan_of(Operation::kValuesGradient, x, weight, lines, context);
  offer(plan.candidates, Method::kRows, true, true);
  plan.candidates.reach_of(Method::kRows) = weight.bytes() > context.cache_bytes ? 2 : 0;
  guess_among(plan.candidates, {{Method::kRows, true}});
  return plan;
}

Plan plan_update(const Rows& x, const Matrix& upstream, bool every_row, const Context& context) {
  constexpr int64_t kPassesOfAStep = 6;
  constexpr int64_t kMostDenseSumBytes = 8 << 20;
  const auto operation = every_row ? Operation::kUpdateOfEveryRow : Operation::kUpdateOfTouchedRows;
  if (parts_of_sum(x, upstream) > 1) return plan_in_parts(operation, x, upstream, context);
  const int64_t row_bytes = upstream.row_bytes();
  const int64_t stepped = every_row
                              ? x.features * row_bytes / kCacheLine
                              : std::min(x.nnz(), x.features) * ceil_div(row_bytes, kCacheLine);
  Plan plan =
      plan_of(operation, x, upstream, lines_of(x, row_bytes) + kPassesOfAStep * stepped, context);
  Candidates& candidates = plan.candidates;
  const Candidates of_rows = plan_grouping(x, upstream, context).candidates;
  candidates.runnable = of_rows.runnable;
  candidates.plausible = of_rows.plausible;
  const bool fits_a_block = x.features <= columns_in_a_block({.reach = 3}, row_bytes, context);
  const int64_t in_a_block = entries_in_a_block(x, row_bytes, context);
  const bool is_filled = every_row || 2 * x.nnz() > x.features;
  // Narrow rows share cache lines, so a few entries touch most of those.
  const bool fills_lines = is_filled || 2 * x.nnz() > x.features * row_bytes / kCacheLine;
  offer(candidates, Method::kBlocks, can_scatter(upstream, 1),
        fits_a_block || (in_a_block >= 2 && (fills_lines || 8 * x.nnz() > x.features)));
  // Its sums take as much memory as a dense gradient, so that must be small.
  const bool is_small = x.features * row_bytes <= kMostDenseSumBytes;
  offer(candidates, Method::kRows, is_small && can_scatter(upstream, 1),
        is_filled && !fits_a_block);
  offer(candidates, Method::kSieves, is_small && can_be_sieved(x, upstream),
        every_row || 16 * x.nnz() > x.features);
  offer(candidates, Method::kHashed, !every_row && can_be_hashed(x, upstream, context),
        2 * x.features > x.nnz());
  // Each block visits every row, which for many short rows would take quadratic time.
  const int64_t transposes = ceil_div(x.features, columns_in_a_transpose({.reach = 2}, x, 1));
  offer(candidates, Method::kColumns, sum_bytes(upstream) > kInterleavedSumBytes,
        x.features < 8 * x.nnz() && 2 * transposes * x.count <= x.nnz());
  const bool is_narrow = row_bytes <= kCacheLine;
  const bool is_wide = row_bytes > 4 * kCacheLine;
  candidates.reach_of(Method::kBlocks) = candidates.reach_of(Method::kColumns) =
      fits_a_block || is_narrow ? 3 : 2;
  // Coming back to a row costs as much as adding many narrow entries.
  const bool has_long_runs = in_a_block >= (is_narrow && is_small ? 32 : 6);
  guess_among(candidates,
              {{Method::kColumns, is_wide && x.nnz() > 2 * x.features && !fits_a_block},
               {Method::kHashed, x.features > 2 * x.nnz() || x.nnz() < 8 * x.count},
               {Method::kSieves, gains_by_sieving(x) && x.nnz() < 32 * x.count},
               {Method::kBlocks, fits_a_block ? is_filled : fills_lines && has_long_runs},
               {Method::kSieves, gains_by_sieving(x)},
               {Method::kRows, !is_wide && 16 * x.nnz() > x.features},
               {of_rows.guess.method, true}});
  return plan;
}

int64_t parts_of_sum(const Rows& x, const Matrix& upstream) {
  constexpr int64_t kLeastEntries = 1 << 15;
  constexpr int64_t kMostLines = 1 << 13;  // a part's sums stay in the L2 cache
  constexpr uint64_t kMostParts = 8;
  const int64_t row_bytes = upstream.row_bytes();
  if (x.nnz() < kLeastEntries || row_bytes > kCacheLine || !can_scatter(upstream, 1)) return 1;
  // Each line of each part is zeroed and added up, which its entries must outweigh.
  const int64_t lines = ceil_div(x.features * row_bytes, kCacheLine);
  if (lines == 0 || lines > kMostLines || x.nnz() < 16 * lines) return 1;
  const auto wanted = static_cast<uint64_t>(x.nnz() / (48 * lines));
  return static_cast<int64_t>(std::bit_floor(std::clamp<uint64_t>(wanted, 2, kMostParts)));
}

// Marks cost a store for each entry and a visit to each touched row, and blanks a pass over every
// row. Without AVX-512's masked stores, that pass must still visit each touched element.
bool are_blanks_cheaper(const Rows& x, const Matrix& upstream, const Context& context) {
  const int64_t elements = x.features * upstream.width;
  if (context.vector_bytes < kCacheLine) return upstream.width <= 3 && elements < 4 * x.nnz();
  return upstream.row_bytes() <= kCacheLine && elements < 10 * x.nnz();
}

bool can_be_sieved(const Rows& x, const Matrix& upstream) {
  return x.indices.type == Type::kInt32 && upstream.type == Type::kFloat32 &&
         upstream.row_bytes() <= kSievedBytes;
}

int64_t rows_in_a_chunk(const Strategy& strategy, int64_t row_bytes) {
  return ceil_div(int64_t{2048} << strategy.reach, row_bytes);
}

int64_t prefetch_distance(const Strategy& strategy, int64_t row_bytes) {
  constexpr int64_t kLinesAhead[kLongestReach + 1] = {0, 48, 176, 400};
  constexpr int64_t kLinesAheadOfTwice[kLongestReach + 1] = {64, 96, 192, 384};
  constexpr int64_t kEntriesAhead = 8;  // popular rows are in the cache, and keep memory idle
  constexpr int64_t kMostUsualLines = 240;
  if (strategy.method == Method::kSweeps) return kEntriesAhead * (strategy.reach + 1);
  const int64_t lines = std::clamp<int64_t>(ceil_div(row_bytes, kCacheLine), 1, 16);
  if (fetches_twice(strategy.method))
    return kEntriesAhead + kLinesAheadOfTwice[strategy.reach] / lines;
  const int64_t ahead = kEntriesAhead + kLinesAhead[strategy.reach] / lines;
  if (strategy.reach == kLongestReach) return ahead;
  return strategy.reach == 0 ? 0 : std::min(ahead, kMostUsualLines / lines);
}

int64_t second_distance(const Strategy& strategy, int64_t row_bytes) {
  return fetches_twice(strategy.method) ? prefetch_distance({.reach = 1}, row_bytes) : 0;
}

int64_t columns_in_a_block(const Strategy& strategy, int64_t row_bytes, const Context& context) {
  return ceil_div(context.cache_bytes >> (kLongestReach + 1 - strategy.reach),
                  std::max<int64_t>(row_bytes, 1));
}

int64_t columns_in_a_transpose(const Strategy& strategy, const Rows& x, int threads) {
  constexpr int64_t kMostColumns = 1 << 15;
  const int64_t entries = int64_t{4096} << strategy.reach;
  const int64_t columns = ceil_div(x.features * entries, std::max<int64_t>(x.nnz(), 1));
  return std::min({columns, kMostColumns, ceil_div(x.features, threads)});
}

int64_t least_buckets(int64_t cache_lines, int threads) {
  constexpr int64_t kLinesInABucket = 6144;
  if (threads == 1) return 1;
  return threads * std::clamp<int64_t>(cache_lines / (threads * kLinesInABucket), 1, 24);
}

// Threads mostly share out the rows. They share out the width where each can then keep its own
// weights in its cache, or where one row is much of the work.
int64_t slices_of_width(const Rows& x, const Matrix& out, Method method, int threads) {
  const bool is_asked = method == Method::kSlices;
  const int64_t least_bytes = is_asked ? kLeastFetchedSliceBytes : 3 * kCacheLine;
  const auto has_a_long_row = [&] {
    for (int64_t part = 0; part < threads; ++part) {
      const Range rows = rows_of_part(x, part, threads);
      if (x.offsets[rows.end] - x.offsets[rows.begin] > x.nnz() / threads * 3 / 2) return true;
    }
    return false;
  };
  int64_t slices = std::clamp<int64_t>(out.row_bytes() / least_bytes, 1, threads);
  if (slices == 1 || !(is_asked || takes_blocks(method) || has_a_long_row())) return 1;
  while (threads % slices != 0) --slices;
  return slices;
}

Range slice_of(Range outputs, Type type, int64_t slice, int64_t slices) {
  const int64_t in_a_line = kCacheLine / size_of(type);
  const Range lines = even_part(ceil_div(outputs.size(), in_a_line), slice, slices);
  return {outputs.begin + lines.begin * in_a_line,
          std::min(outputs.begin + lines.end * in_a_line, outputs.end)};
}

int64_t lines_of_stepping(int64_t rows, const Matrix& weight) {
  // A row is read and written in the weight and in up to three moments.
  constexpr int64_t kLinesPerLineOfWeight = 6;
  return rows * ceil_div(weight.row_bytes(), kCacheLine) * kLinesPerLineOfWeight;
}

int plan_bucket_shift(const Rows& x, int64_t least) {
  constexpr int64_t kEntriesInABucket = 1024;
  constexpr int64_t kLeastEntriesInABucket = 16;
  constexpr int64_t kMostBuckets = 1024;  // each is a stream of writes, which needs a cached line
  const int64_t for_bitmaps = std::min(ceil_div(x.features, int64_t{1} << kMostBitmapShift),
                                       x.nnz() / kLeastEntriesInABucket);
  const int64_t wanted = std::clamp<int64_t>(
      std::max({x.nnz() / kEntriesInABucket, for_bitmaps, least}), 1, kMostBuckets);
  int shift = 0;
  while (x.features > wanted << shift) ++shift;
  return shift;
}

bool ranks_with_bitmap(int shift, int64_t entries) {
  constexpr int64_t kMostBitsPerEntry = 2048;
  return shift <= kMostBitmapShift && int64_t{1} << shift <= kMostBitsPerEntry * entries;
}

}  // namespace sl::cpu
