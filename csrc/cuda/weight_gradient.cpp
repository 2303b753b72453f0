// The forward product of the transposed batch, where a hot column is just a long row. It is planned
// for the most columns that there could be, so every form of the gradient has the same bits.

#include <algorithm>
#include <stdexcept>

#include "cuda/forward.h"
#include "cuda/operations.h"
#include "cuda/transpose.h"

namespace sl::cuda {
namespace {

Product product_of(const Transposed& transposed, const WeightGradient& op, const Matrix& out) {
  return {{.x = transposed.x,
           .weight = op.upstream,
           .bias = {},
           .out = out,
           .alpha = op.alpha,
           .beta = 0},
          transposed.count};
}

}  // namespace

int64_t most_columns(const Batch& x) { return x.rows() == 0 ? 0 : std::min(x.nnz(), x.features); }

void weight_gradient(const WeightGradient& op, const Matrix& out, const Context& context) {
  if (most_columns(op.x) == 0) return;
  const Transposed transposed = transpose(sort_by_column(op.x, nullptr, context), {}, context);
  Product product = product_of(transposed, op, out);
  product.out_rows = transposed.columns;
  run_forward(product, context);
}

void sparse_weight_gradient(const WeightGradient& op, const AllocateRows& allocate,
                            const Context& context) {
  if (most_columns(op.x) == 0) {
    allocate(0);
    return;
  }
  const Counter distinct = context.new_counter();
  const SortedEntries sorted = sort_by_column(op.x, distinct.on_device, context);
  const int64_t count = distinct.wait_and_read();
  if (!in_range(count, most_columns(op.x) + 1)) throw std::invalid_argument("too many columns");
  const RowSparse out = allocate(count);
  const PaddedIds ids{out.row_ids.as<int64_t>(), count};
  run_forward(product_of(transpose(sorted, ids, context), op, out.values), context);
}

void padded_weight_gradient(const WeightGradient& op, const PaddedIds& ids, const Matrix& values,
                            const Context& context) {
  if (most_columns(op.x) == 0) return;
  const Transposed transposed = transpose(sort_by_column(op.x, nullptr, context), ids, context);
  Product product = product_of(transposed, op, values);
  product.pads = true;
  run_forward(product, context);
}

}  // namespace sl::cuda
