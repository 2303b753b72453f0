// Narrow rows are summed where they lie. For wide ones the batch is transposed, and the forward
// kernel multiplies it by the upstream gradient.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <span>
#include <vector>

#include "cpu/buckets.h"
#include "cpu/column_ranges.h"
#include "cpu/forward.h"
#include "cpu/operations.h"

namespace sl::cpu {
namespace {

void zero_rows(const Matrix& out, Range rows) {
  const int64_t bytes = rows.size() * out.row_bytes();
  if (bytes > 0)
    std::memset(static_cast<std::byte*>(out.data) + rows.begin * out.row_bytes(), 0, bytes);
}

void zero_untouched_rows(const Buckets& buckets, const Matrix& out) {
  buckets.for_each([&](const Bucket& bucket, int64_t /*part*/) {
    auto [next, end] = buckets.columns_of(bucket);
    for (const int64_t column : std::span(bucket.columns, bucket.distinct)) {
      zero_rows(out, {next, column});
      next = column + 1;
    }
    zero_rows(out, {next, std::min(end, out.rows)});
  });
}

void scatter(const Rows& x, const Matrix& upstream, const DenseRows& out, int threads) {
  const auto run = [&](int64_t part) {
    const Range columns = even_part(x.features, part, threads);
    if (!out.holds_zeros) zero_rows(out.values, columns);
    return kernels().scatter({x, upstream, out.values}, columns);
  };
  if (!parallel_all(threads, threads, run)) throw MalformedBatch();
}

// A counting sort by slot, which keeps a column's entries in their stored order. It writes where
// each column ends among the entries of all buckets.
template <class T>
void transpose_bucket(const Bucket& bucket, int32_t* ends, int32_t* rows, T* values) {
  const auto* entries = static_cast<const Entry<T>*>(bucket.entries);
  std::fill_n(ends, bucket.distinct, 0);
  for (int64_t k = 0; k < bucket.size; ++k) ++ends[bucket.slots[k]];
  std::exclusive_scan(ends, ends + bucket.distinct, ends, bucket.entries_before);
  for (int64_t k = 0; k < bucket.size; ++k) {
    const int32_t place = ends[bucket.slots[k]]++;
    rows[place] = entries[k].row;
    values[place] = entries[k].value;
  }
}

// Writes a row of `out` for each distinct column: one after another or, if `is_dense`, in its own.
void multiply_transposed(const WeightGradient& op, const Buckets& buckets, const Matrix& out,
                         bool is_dense, const Context& context) {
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
    with_real_type(out.type, [&]<class T>(T) {
      transpose_bucket(bucket, offsets.data() + bucket.distinct_before + 1, rows.data(),
                       values.as<T>());
    });
  });
  const Rows transposed{
      offsets.data(), buckets.distinct(), {rows.data(), Type::kInt32, nnz}, values, op.x.rows()};
  run_forward({.x = transposed,
               .weight = op.upstream,
               .bias = {},
               .out = out,
               .alpha = op.alpha,
               .out_rows = is_dense ? columns.data() : nullptr},
              context);
}

void multiply(const WeightGradient& op, Summing summing, const Buckets& buckets, const Matrix& out,
              bool is_dense, const Context& context) {
  if (out.width == 0) return;
  if (summing == Summing::kTransposed)
    return multiply_transposed(op, buckets, out, is_dense, context);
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

void weight_gradient(const WeightGradient& op, const DenseRows& out, const Context& context) {
  const CheckedBatch x(op.x);
  const auto [summing, threads] =
      plan_weight_gradient(x.rows(), op.upstream, op.alpha, true, context);
  if (summing == Summing::kScatter) return scatter(x.rows(), op.upstream, out, threads);
  const Buckets buckets(x.rows(), threads);
  if (!out.holds_zeros) zero_untouched_rows(buckets, out.values);
  multiply(op, summing, buckets, out.values, true, context);
}

void sparse_weight_gradient(const WeightGradient& op, const AllocateRows& allocate,
                            const Context& context) {
  const CheckedBatch x(op.x);
  const auto [summing, threads] =
      plan_weight_gradient(x.rows(), op.upstream, op.alpha, false, context);
  if (sums_in_ranges(x.rows(), op.upstream, threads, context.cache_bytes) &&
      try_summing_in_ranges(op, x.rows(), allocate, threads))
    return;
  const Buckets buckets(x.rows(), threads);
  const RowSparse out = allocate(buckets.distinct());
  if (buckets.distinct() == 0) return;
  buckets.for_each([&](const Bucket& bucket, int64_t /*part*/) {
    std::copy_n(bucket.columns, bucket.distinct,
                out.row_ids.as<int64_t>() + bucket.distinct_before);
  });
  multiply(op, summing, buckets, out.values, false, context);
}

}  // namespace sl::cpu
