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

void weight_gradient(const WeightGradient& op, const Matrix& out, const Context& context) {
  if (is_empty(op.x)) return;
  const Transposed transposed = transpose(op.x, nullptr, context);
  Product product = product_of(transposed.x, op, out);
  product.rows_in_use = transposed.count;
  product.out_rows = transposed.columns;
  run_forward(product, context);
}

void sparse_weight_gradient(const WeightGradient& op, int32_t* count,
                            const std::function<RowSparse()>& allocate, const Context& context) {
  if (is_empty(op.x)) throw std::invalid_argument("the batch must have entries");
  Transposed transposed = transpose(op.x, count, context);
  const RowSparse out = allocate();
  if (out.columns.size > transposed.x.rows()) throw std::invalid_argument("too many columns");
  transposed.x.offsets.size = out.columns.size + 1;
  copy_columns(transposed, out.columns, context);
  run_forward(product_of(transposed.x, op, out.rows), context);
}

}  // namespace sl::cuda
