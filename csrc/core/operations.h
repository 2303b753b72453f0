// The arguments of each operation, the same on every device. The bindings check that shapes and
// types agree before they build one.
#pragma once

#include "core/views.h"

namespace sl {

// out = alpha * x @ weight + beta * bias
struct Forward {
  Batch x;
  Matrix weight;
  Matrix bias;  // no rows for no bias, one for all of `out`, or one for each row of it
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

// out[k] = alpha * dot(upstream[row of entry k], weight[column of entry k]), also known as SDDMM.
struct ValuesGradient {
  Batch x;
  Matrix upstream;
  Matrix weight;
  Array out;
  double alpha;
};

// A gradient with one row for each distinct column of a batch, in ascending order.
struct RowSparse {
  Array columns;  // int64
  Matrix rows;
};

}  // namespace sl
