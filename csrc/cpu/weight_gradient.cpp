// The weight gradient, by each method that starts from buckets. For wide rows the batch is
// transposed, and the forward kernel multiplies it by the upstream gradient.
#include <algorithm>
#include <span>
#include <vector>

#include "cpu/buckets.h"
#include "cpu/column_ranges.h"
#include "cpu/forward.h"
#include "cpu/operations.h"
#include "cpu/scatter.h"
#include "cpu/sum_in_parts.h"

namespace sl::cpu {
namespace {

void zero_untouched_rows(const RankedBuckets& buckets, const Matrix& out, bool streams) {
  buckets.for_each([&](const Bucket& bucket, int64_t /*part*/) {
    auto [next, end] = buckets.columns_of(bucket);
    end = std::min(end, out.rows);
    // Many small gaps take longer than one pass over all the rows.
    if (bucket.distinct > (end - next) / 4 && out.row_bytes() > kNarrowSumBytes) {
      for (const int64_t column : std::span(bucket.columns, bucket.distinct)) {
        kernels().zero_rows(out, {next, column}, false);
        next = column + 1;
      }
    }
    kernels().zero_rows(out, {next, end}, streams);
  });
}

// Writes a row of `out` for each distinct column: one after another or, if `is_dense`, in its own.
void multiply_transposed(const WeightGradient& op, const RankedBuckets& buckets, const Matrix& out,
                         bool is_dense, Strategy strategy, const Context& context) {
  const int64_t nnz = op.x.nnz();
  const Scratch<int32_t> offsets(buckets.distinct() + 1);
  const Scratch<int32_t> columns(is_dense ? buckets.distinct() : 0);
  const Scratch<int32_t> rows(nnz);
  const Scratch<std::byte> bytes(nnz * size_of(out.type));
  const Array values{bytes.data(), out.type, nnz};
  offsets[0] = 0;
  buckets.for_each([&](const Bucket& bucket, int64_t /*part*/) {
    if (is_dense)
      std::copy_n(bucket.columns, bucket.distinct, columns.data() + bucket.distinct_before);
    transpose_bucket(bucket, bucket.entries_before, offsets.data() + bucket.distinct_before + 1,
                     rows.data(), values.data);
  });
  const Rows transposed{
      offsets.data(), buckets.distinct(), {rows.data(), Type::kInt32, nnz}, values, op.x.rows()};
  strategy.method = Method::kRows;
  run_forward({.x = transposed,
               .weight = op.upstream,
               .bias = {},
               .out = out,
               .alpha = op.alpha,
               .out_rows = is_dense ? columns.data() : nullptr},
              strategy, context);
}

// A few rows of the dense gradient at a time are put together in the core's cache and streamed out,
// so that memory takes one write of each line, and no read.
void stream_transposed(const WeightGradient& op, const Buckets& buckets, const Matrix& out,
                       const Strategy& strategy, const Context& context) {
  const int64_t chunk = 4 * rows_in_a_chunk(strategy, out.row_bytes());
  const PerThread<std::byte> all_staged(buckets.parts(), chunk * out.row_bytes());
  const PerThread<int32_t> all_places(buckets.parts(), chunk);
  Transposes transposes(buckets, out.type);
  const int64_t distance = op.upstream.bytes() > context.cache_bytes ? 8 : 0;
  for (int part = 0; part < buckets.parts(); ++part)
    std::fill_n(all_staged[part], chunk * out.row_bytes(), std::byte{});
  buckets.for_each_as_threads_come_free([&](const Bucket& bucket, int64_t thread) {
    const Matrix staged{all_staged[thread], out.type, chunk, out.width};
    int32_t* const places = all_places[thread];
    const Transpose by_column = transposes.take(bucket, thread);
    const Range own = buckets.columns_of(bucket);
    const int64_t end = std::min(own.end, out.rows);
    for (int64_t first = own.begin, done = 0; first < end; first += chunk) {
      const Range columns{first, std::min(first + chunk, end)};
      int64_t count = 0;
      for (; done + count < bucket.distinct && bucket.columns[done + count] < columns.end; ++count)
        places[count] = static_cast<int32_t>(bucket.columns[done + count] - first);
      const Rows transposed{by_column.offsets + done,
                            count,
                            {by_column.rows, Type::kInt32, bucket.size},
                            {by_column.values, out.type, bucket.size},
                            op.x.rows()};
      kernels().forward({.x = transposed,
                         .weight = op.upstream,
                         .bias = {},
                         .out = staged,
                         .alpha = op.alpha,
                         .out_rows = places,
                         .prefetch_distance = distance},
                        {0, count}, {0, out.width});
      kernels().stream_rows(staged, out, columns);
      done += count;
    }
  });
}

void multiply(const WeightGradient& op, const RankedBuckets& buckets, const Matrix& out,
              bool is_dense, const Strategy& strategy, const Context& context) {
  if (out.width == 0) return;
  if (strategy.method == Method::kTransposed)
    return multiply_transposed(op, buckets, out, is_dense, strategy, context);
  std::vector<int64_t> starts(buckets.parts() + 1);
  for (int part = 0; part < buckets.parts(); ++part) {
    starts[part + 1] = starts[part] + buckets.most_distinct(part) * kNarrowSumBytes;
  }
  const Scratch<std::byte> sums(starts.back());
  buckets.for_each([&](const Bucket& bucket, int64_t part) {
    kernels().sum_bucket({op.upstream, op.alpha, out, is_dense, sums.data() + starts[part]},
                         bucket);
  });
}

}  // namespace

void weight_gradient(const WeightGradient& op, const Matrix& out, const Context& context) {
  const CheckedBatch x(op.x);
  if (out.width == 0) return;
  const Plan plan = plan_weight_gradient(x.rows(), op.upstream, op.alpha, context);
  run_measured(plan, [&](const Strategy& strategy) {
    if (scatters(strategy.method)) return scatter(x.rows(), op.upstream, out, strategy, context);
    const int threads = threads_of(strategy, context);
    if (strategy.method == Method::kParts) {
      PartSums(x.rows(), op.upstream, Sign::kNone, threads)
          .add_up({0, out.rows}, out.data, nullptr);
      return;
    }
    if (strategy.method == Method::kTransposed && strategy.streams) {
      const Buckets buckets(x.rows(), threads, least_buckets(out.bytes() / kCacheLine, threads));
      return stream_transposed(op, buckets, out, strategy, context);
    }
    const RankedBuckets buckets(x.rows(), threads);
    zero_untouched_rows(buckets, out, strategy.streams);
    multiply(op, buckets, out, true, strategy, context);
  });
}

void sparse_weight_gradient(const WeightGradient& op, const AllocateRows& allocate,
                            const Context& context) {
  const CheckedBatch x(op.x);
  const Plan plan = plan_sparse_weight_gradient(x.rows(), op.upstream, op.alpha, context);
  run_measured(plan, [&](const Strategy& strategy) {
    if (scatters(strategy.method))
      return scatter_touched(x.rows(), op.upstream, allocate, strategy, context);
    const int threads = threads_of(strategy, context);
    if (strategy.method == Method::kParts)
      return sum_touched_in_parts(x.rows(), op.upstream, allocate, threads);
    if (strategy.method == Method::kRanges && op.upstream.width > 0 &&
        try_summing_in_ranges(op, x.rows(), allocate, threads))
      return;
    const RankedBuckets buckets(x.rows(), threads);
    const RowSparse out = allocate(buckets.distinct());
    if (buckets.distinct() == 0) return;
    buckets.for_each([&](const Bucket& bucket, int64_t /*part*/) {
      std::copy_n(bucket.columns, bucket.distinct,
                  out.row_ids.as<int64_t>() + bucket.distinct_before);
    });
    multiply(op, buckets, out.values, false, strategy, context);
  });
}

}  // namespace sl::cpu
