// The arguments of each operation, the same on every device. The bindings check that shapes and
// types agree before they build one.
#pragma once

#include <functional>

#include "core/optim/drift.h"
#include "core/optim/rule.h"
#include "core/views.h"

namespace sl {

// out = alpha * x @ weight + beta * bias
struct Forward {
  Batch x;
  Matrix weight;  // if int8, as in quantized.h, the other tensors are float32
  Matrix bias;    // no rows for no bias, one for all of `out`, or one for each row of it
  Matrix out;
  double alpha;
  double beta;
};

// The gradient of the weight is alpha * x.T @ upstream. Where it goes is a separate argument.
struct WeightGradient {
  Batch x;
  Matrix upstream;
  double alpha;
};

// out[k] = alpha * dot(upstream[row of entry k], weight[column of entry k]) + bias[that column],
// also known as SDDMM. With a bias, it is the forward pass of an output layer.
struct ValuesGradient {
  Batch x;
  Matrix upstream;
  Matrix weight;
  Array bias;  // with null data for none
  Array out;
  double alpha;
};

// The rows of a weight's gradient that may not be zero: one for each distinct column of a batch.
struct RowSparse {
  Array row_ids;  // int64, ascending
  Matrix values;
};

// Gives the memory for that many rows.
using AllocateRows = std::function<RowSparse(int64_t)>;

// Applies `rule` to the gradient's rows or, as if the others were zeros, to every row.
struct Update {
  WeightAndMoments tensors;
  RowSparse gradient;
  Rule rule;
  bool every_row;
  uint32_t step = 1;  // its number, from which a 16-bit weight's rounding is drawn
  // Given these, the gradient is x.T @ upstream, and is never written out whole.
  Batch x{};
  Matrix upstream{};
  int32_t* stamps = nullptr;  // if given, each row of the gradient is stamped `mark`
  int32_t mark = 0;

  SL_INLINE bool has_factors() const { return x.offsets.data != nullptr; }

  // Such a gradient needs no row ids, and their data may be null.
  SL_INLINE bool has_every_row() const { return gradient.row_ids.size == tensors.weight.rows; }
};

// A row with stamp s < steps has missed the steps since, and takes drifts[s]. Each row visited is
// then stamped `steps`. Indices that are out of range are passed over.
struct CatchUp {
  WeightAndMoments tensors;
  Array indices;  // with null data, the numbers below its size
  int32_t* stamps;
  const Drift<double>* drifts;
  int32_t steps;
  bool are_distinct;
};

}  // namespace sl
