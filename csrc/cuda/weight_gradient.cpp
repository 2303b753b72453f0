// The forward product of the transposed batch, where a hot column is just a long row.

#include <stdexcept>

#include "cuda/forward.h"
#include "cuda/operations.h"
#include "cuda/transpose.h"

namespace sl::cuda {
namespace {

bool is_empty(const Batch& x) { return x.rows() == 0 || x.nnz() == 0 || x.features == 0; }

Product product_of(const Batch& transposed, const WeightGradient& op, const Matrix& out) {
  return {{.x = transposed,
           .weight = op.upstream,
           .bias = {},
           .out = out,
           .alpha = op.alpha,
           .beta = 0}};
}

}  // namespace

void weight_gradient(const WeightGradient& op, const DenseRows& out, const Context& context) {
  if (!out.holds_zeros) throw std::invalid_argument("a dense gradient must start as zeros");
  if (is_empty(op.x)) return;
  const Transposed transposed = transpose(op.x, nullptr, context);
  Product product = product_of(transposed.x, op, out.values);
  product.rows_in_use = transposed.count;
  product.out_rows = transposed.columns;
  run_forward(product, context);
}

void sparse_weight_gradient(const WeightGradient& op, const AllocateRows& allocate,
                            const Context& context) {
  if (is_empty(op.x)) {
    allocate(0);
    return;
  }
  const Counter distinct = context.new_counter();
  Transposed transposed = transpose(op.x, distinct.on_device, context);
  const int64_t count = distinct.wait_and_read();
  if (!in_range(count, transposed.x.rows() + 1)) throw std::invalid_argument("too many columns");
  const RowSparse out = allocate(count);
  transposed.x.offsets.size = count + 1;
  copy_columns(transposed, out.row_ids, context);
  run_forward(product_of(transposed.x, op, out.values), context);
}

}  // namespace sl::cuda
