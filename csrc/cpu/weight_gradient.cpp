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

namespace sl::cpu {
namespace {

void zero_untouched_rows(const Buckets& buckets, const Matrix& out, bool streams) {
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
void multiply_transposed(const WeightGradient& op, const Buckets& buckets, const Matrix& out,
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
    transpose_bucket(bucket, offsets.data() + bucket.distinct_before + 1, rows.data(), values.data);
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

void multiply(const WeightGradient& op, const Buckets& buckets, const Matrix& out, bool is_dense,
              const Strategy& strategy, const Context& context) {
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
    if (strategy.method == Method::kRows || strategy.method == Method::kBlocks)
      return scatter(x.rows(), op.upstream, out, strategy, context);
    const Buckets buckets(x.rows(), threads_of(strategy, context));
    zero_untouched_rows(buckets, out, strategy.streams);
    multiply(op, buckets, out, true, strategy, context);
  });
}

void sparse_weight_gradient(const WeightGradient& op, const AllocateRows& allocate,
                            const Context& context) {
  const CheckedBatch x(op.x);
  const Plan plan = plan_sparse_weight_gradient(x.rows(), op.upstream, context);
  run_measured(plan, [&](const Strategy& strategy) {
    const int threads = threads_of(strategy, context);
    if (strategy.method == Method::kRanges && op.upstream.width > 0 &&
        try_summing_in_ranges(op, x.rows(), allocate, threads))
      return;
    const Buckets buckets(x.rows(), threads);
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
