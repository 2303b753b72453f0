// The CUDA back end. Each function only queues work on the context's stream. A bad column gives
// NaN in its row of the product and in its value's gradient, and adds nothing to the weight's.
// Bad offsets give meaningless numbers. Neither leads out of bounds. Entries after the last row
// are spare room: they count for nothing, and their values' gradient is zero.
#pragma once

#include "core/operations.h"
#include "cuda/clock.h"
#include "cuda/context.h"

namespace sl::cuda {

void forward(const Forward& op, const Context& context);

// `out` must hold zeros.
void weight_gradient(const WeightGradient& op, const Matrix& out, const Context& context);

// Waits for the number of distinct columns, calls `allocate` with it, and fills what that returns.
void sparse_weight_gradient(const WeightGradient& op, const AllocateRows& allocate,
                            const Context& context);

// The number of distinct columns that a batch of these sizes could have.
int64_t most_columns(const Batch& x);

// The distinct columns, ascending, and then padding up to `size`.
struct PaddedIds {
  int64_t* row_ids;  // padded with the number of features, which every kernel passes over
  int64_t size;
};

// Does not wait. It fills most_columns() rows, of which the padding holds negative zeros.
void padded_weight_gradient(const WeightGradient& op, const PaddedIds& ids, const Matrix& values,
                            const Context& context);

void values_gradient(const ValuesGradient& op, const Context& context);

void update(const Update& op, const Context& context);

// Advances the clock, and takes from it the numbers of the rule that change from step to step.
void update_by_clock(const Update& op, const Clock& clock, const Context& context);

void catch_up(const CatchUp& op, const Context& context);

}  // namespace sl::cuda
