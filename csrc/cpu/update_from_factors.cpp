// A few rows of the gradient at a time are summed into the core's cache, and spent at once. The
// sums and the rule are the kernels that the other paths use, so the bits are theirs too.
#include <algorithm>
#include <optional>

#include "core/arithmetic.h"
#include "cpu/buckets.h"
#include "cpu/column_ranges.h"
#include "cpu/scatter.h"
#include "cpu/update.h"

namespace sl::cpu {
namespace {

Update with_rows(Update op, int64_t* row_ids, int64_t count, void* values) {
  op.gradient = {{row_ids, Type::kInt64, count}, op.tensors.weight};
  op.gradient.values.data = values;
  return op;
}

// For a batch that touches many of the rows. It is scattered into one block of them at a time. With
// short rows, finding each block's entries is most of the work, so a thread may take only one.
bool try_by_blocks(const Update& op, const Rows& x, const Strategy& strategy,
                   const Context& context) {
  const Matrix& weight = op.tensors.weight;
  const int threads = threads_of(strategy, context);
  const int64_t block =
      strategy.method != Method::kBlocks
          ? ceil_div(x.features, threads)
          : std::min(columns_in_a_block(strategy, weight.row_bytes(), context), x.features);
  const bool sieves = strategy.method == Method::kSieves;
  const auto add = sieves ? kernels().sieve : kernels().scatter;
  if (!sieves && (threads > 1 || block < x.features) && !do_columns_ascend(x, threads))
    return false;
  const PerThread<std::byte> all_sums(threads, block * weight.row_bytes());
  const PerThread<int32_t> cursors(threads, x.count);
  const int64_t words = op.every_row ? 0 : ceil_div(block, 64);
  const PerThread<uint64_t> all_marks(threads, words);
  const PerThread<int64_t> row_ids(threads, 64 * words + 8);
  // Each part searches every row, so there are only enough to even out the work.
  const int64_t parts = threads * std::clamp<int64_t>(x.features / (4 * block * threads), 1, 4);
  std::atomic<int64_t> next_part{0};
  std::atomic<int64_t> added{0};
  parallel_for(threads, threads, [&](int64_t thread) {
    const Matrix sums{all_sums[thread], weight.type, block, weight.width};
    uint64_t* const marks = op.every_row ? nullptr : all_marks[thread];
    std::fill_n(marks, words, 0);
    for (int64_t part = thread; part < parts; part = threads + next_part++) {
      const Range own = even_part(x.features, part, parts);
      if (!sieves) kernels().find_runs(x, own.begin, cursors[thread]);
      for (int64_t first = own.begin; first < own.end; first += block) {
        const Range columns{first, std::min(first + block, own.end)};
        kernels().zero_rows(sums, {0, columns.size()}, false);
        added += add({.x = x,
                      .upstream = op.upstream,
                      .out = sums,
                      .next = cursors[thread],
                      .prefetch_distance = 0,
                      .first_column = first,
                      .marks = marks},
                     columns);
        Update step = with_rows(op, nullptr, weight.rows, sums.data);
        step.first_position = first;
        step.is_by_row = true;
        if (op.every_row) {
          update_part(step, columns, {});
        } else {
          const Range touched{0, kernels().take_marks(marks, columns, row_ids[thread])};
          step.gradient.row_ids = {row_ids[thread], Type::kInt64, touched.end};
          update_part(step, touched, touched);
        }
      }
    }
  });
  if (added != x.nnz()) throw MalformedBatch();
  return true;
}

// Narrow rows are few bytes in all, so they are summed first.
bool try_by_ranges(const Update& op, const Rows& x, int threads) {
  std::optional<Scratch<int64_t>> row_ids;
  std::optional<Scratch<std::byte>> values;
  Update of_rows = op;
  const auto allocate = [&](int64_t count) {
    void* sums = values.emplace(count * op.upstream.row_bytes()).data();
    of_rows = with_rows(op, row_ids.emplace(count).data(), count, sums);
    return of_rows.gradient;
  };
  if (!try_summing_in_ranges({op.x, op.upstream, 1}, x, allocate, threads)) return false;
  update_from_rows(of_rows, threads);
  return true;
}

// The rows of the weight that these positions of a bucket's gradient stand for.
Range rows_around(Range columns, const int64_t* row_ids, int64_t count, Range positions) {
  return {positions.begin == 0 ? columns.begin : row_ids[positions.begin],
          positions.end == count ? columns.end : row_ids[positions.end]};
}

// The update prefetches only for later rows. These arrive while the bucket is summed.
void prefetch_first_rows(const Update& op, const int64_t* row_ids, int64_t count) {
  constexpr int64_t kBytes = 2048;
  const WeightAndMoments& tensors = op.tensors;
  const int64_t row_bytes = tensors.weight.row_bytes();
  for (int64_t k = 0; k < count && k * std::max(row_bytes, kCacheLine) < kBytes; ++k) {
    for (const void* array : {tensors.weight.data, tensors.first, tensors.second}) {
      for (int64_t at = 0; array != nullptr && at < std::min(row_bytes, kBytes); at += kCacheLine)
        prefetch(reinterpret_cast<uintptr_t>(array) + row_ids[k] * row_bytes + at);
    }
  }
}

void by_buckets(const Update& op, const Rows& x, const Strategy& strategy, const Context& context) {
  const Matrix& weight = op.tensors.weight;
  const bool is_transposed = strategy.method == Method::kTransposed ||
                             weight.width * size_of(sum_type(weight.type)) > kNarrowSumBytes;
  const int threads = threads_of(strategy, context);
  const int64_t most_rows = op.every_row ? x.features : x.nnz();
  const Buckets buckets(
      x, threads, parts_for(6 * most_rows * ceil_div(weight.row_bytes(), kCacheLine), threads));
  const int64_t most = buckets.most_distinct();
  const int64_t chunk = is_transposed ? rows_in_a_chunk(strategy, weight.row_bytes()) : most;
  const PerThread<std::byte> values(buckets.parts(), chunk * weight.row_bytes());
  const PerThread<std::byte> sums(buckets.parts(), is_transposed ? 0 : most * kNarrowSumBytes);
  const PerThread<int64_t> all_ids(buckets.parts(), most);
  const Transposes transposes(is_transposed ? x.nnz() : 0, op.upstream, buckets, context);

  buckets.for_each_as_threads_come_free([&](Bucket bucket, int64_t thread) {
    int64_t* const row_ids = all_ids[thread];
    std::copy_n(bucket.columns, bucket.distinct, row_ids);
    if (!op.every_row) prefetch_first_rows(op, row_ids, bucket.distinct);
    Update part = with_rows(op, row_ids, bucket.distinct, values[thread]);
    const Matrix& out = part.gradient.values;
    if (is_transposed) {
      transposes.take(bucket, thread);
    } else {
      bucket.distinct_before = 0;
      kernels().sum_bucket({op.upstream, 1, out, false, sums[thread]}, bucket);
    }
    Range columns = buckets.columns_of(bucket);
    columns.end = std::min(columns.end, weight.rows);
    for (int64_t first = 0; first == 0 || first < bucket.distinct; first += chunk) {
      const Range positions{first, std::min(first + chunk, bucket.distinct)};
      if (is_transposed) transposes.multiply(thread, positions, 1, out);
      part.first_position = first;
      const Range stepped =
          op.every_row ? rows_around(columns, row_ids, bucket.distinct, positions) : positions;
      update_part(part, stepped, positions);
    }
  });
}

}  // namespace

void update_from_factors(const Update& op, const Context& context) {
  const CheckedBatch checked(op.x);
  const Rows& x = checked.rows();
  run_measured(plan_update(x, op.upstream, op.every_row, context), [&](const Strategy& strategy) {
    if (scatters(strategy.method) && try_by_blocks(op, x, strategy, context)) return;
    if (strategy.method == Method::kRanges && try_by_ranges(op, x, threads_of(strategy, context)))
      return;
    by_buckets(op, x, strategy, context);
  });
}

}  // namespace sl::cpu
