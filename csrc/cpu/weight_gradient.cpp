// Two ways, chosen by type and width alone: scatter each entry into its column's row, or transpose
// the batch and run the forward kernel on that.
#include <algorithm>
#include <cstring>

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
  const ScatterPlan plan{x, upstream, out};
  const auto run = [&](int64_t part) {
    return kernels().scatter(plan, even_part(x.features, part, threads));
  };
  if (!parallel_all(threads, threads, run)) throw MalformedBatch();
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
    std::memset(out.rows.data, 0, out.rows.bytes());
    scatter(touched.compact(x.rows()), op.upstream, out.rows, threads);
  } else {
    multiply_transposed(op, touched.compact(x.rows()), out.rows, nullptr, threads);
  }
}

}  // namespace sl::cpu
