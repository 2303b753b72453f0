// Two ways, chosen by type and width alone: scatter each entry into its column's row, or transpose
// the batch and run the forward kernel on that.
#include <algorithm>
#include <cstring>

#include "core/arithmetic.h"
#include "cpu/forward.h"
#include "cpu/operations.h"
#include "cpu/parallel.h"
#include "cpu/touched_columns.h"
#include "cpu/transpose.h"

namespace sl::cpu {
namespace {

// The scatter sums in the output, which rules out 16-bit types and scaling afterwards. It wins
// while a row is too narrow to repay a transpose.
bool prefers_scatter(const WeightGradient& op) {
  const Matrix& upstream = op.upstream;
  return upstream.type == sum_type(upstream.type) && op.alpha == 1 && upstream.width > 0 &&
         upstream.row_bytes() <= kScatterRowBytes;
}

// `out` must hold zeros.
void scatter(const Rows& x, const Matrix& upstream, const Matrix& out, int threads) {
  // Every thread reads every entry, so more threads help only with cache misses and page faults.
  threads = out.bytes() > core_cache_bytes() ? threads_for(x.nnz(), threads) : 1;
  const ScatterPlan plan{x, {0, x.count}, upstream, out};
  const auto run = [&](int64_t part) {
    return kernels().scatter(plan, even_part(x.features, part, threads));
  };
  if (!parallel_all(threads, threads, run)) throw MalformedBatch();
}

// For a batch with no untouched columns, whose gradient is small beside its entries. Each half of
// the rows is summed apart, on any number of threads, and the halves are then added.
void scatter_in_halves(const Rows& x, const Matrix& upstream, const Matrix& out, int threads) {
  // Rows are padded, since AVX2 is slow to store part of a vector.
  const int64_t lanes = out.width == 1 ? 1 : 32 / size_of(out.type);
  const Matrix half{nullptr, out.type, out.rows, ceil_div(out.width, lanes) * lanes};
  const Block halves(2 * half.bytes());
  threads = threads_for(x.nnz(), threads);
  parallel_for(2, threads, [&](int64_t part) {
    Matrix sums = half;
    sums.data = static_cast<std::byte*>(halves.data()) + part * half.bytes();
    std::memset(sums.data, 0, sums.bytes());
    kernels().scatter({x, rows_of_part(x, part, 2), upstream, sums}, {0, x.features});
  });
  const auto add = [&]<class T>(const T* first, Range rows) {
    const T* second = first + half.rows * half.width;
    // Without padding, many rows are one long one.
    const int64_t step = half.width == out.width ? rows.size() : 1;
    for (int64_t row = rows.begin; row < rows.end; row += step) {
      const int64_t at = row * half.width;
      std::transform(first + at, first + at + step * out.width, second + at, out.row<T>(row),
                     std::plus());
    }
  };
  parallel_for(2, threads, [&](int64_t part) {
    const Range rows = even_part(out.rows, part, 2);
    return out.type == Type::kFloat32 ? add(static_cast<float*>(halves.data()), rows)
                                      : add(static_cast<double*>(halves.data()), rows);
  });
}

void multiply_transposed(const WeightGradient& op, const Rows& compact, const Matrix& out,
                         const int32_t* out_rows, int threads) {
  const Transposed transposed(compact, threads);
  run_forward({.x = transposed.rows(),
               .weight = op.upstream,
               .bias = {},
               .out = out,
               .alpha = op.alpha,
               .out_rows = out_rows},
              threads);
}

}  // namespace

void weight_gradient(const WeightGradient& op, const Matrix& out, int threads) {
  const CheckedBatch x(op.x);
  if (prefers_scatter(op)) {
    scatter(x.rows(), op.upstream, out, threads);
  } else {
    const TouchedColumns touched = touched_columns(x.rows(), threads);
    multiply_transposed(op, touched.compact(x.rows()), out, touched.columns.data(), threads);
  }
}

void sparse_weight_gradient(const WeightGradient& op,
                            const std::function<RowSparse(int64_t)>& allocate, int threads) {
  const CheckedBatch x(op.x);
  const TouchedColumns touched = touched_columns(x.rows(), threads);
  const RowSparse out = allocate(touched.count);
  if (touched.count == 0) return;
  std::copy_n(touched.columns.data(), touched.count, out.columns.as<int64_t>());
  if (prefers_scatter(op)) {
    scatter_in_halves(touched.compact(x.rows()), op.upstream, out.rows, threads);
  } else {
    multiply_transposed(op, touched.compact(x.rows()), out.rows, nullptr, threads);
  }
}

}  // namespace sl::cpu
