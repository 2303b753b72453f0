// The CUDA back end. Each function only queues work on the context's stream. A bad column gives
// NaN in its row of the product and in its value's gradient, and adds nothing to the weight's.
// Bad offsets give meaningless numbers. Neither leads out of bounds.
#pragma once

#include "core/operations.h"
#include "cuda/context.h"

namespace sl::cuda {

void forward(const Forward& op, const Context& context);

// `out` must hold zeros.
void weight_gradient(const WeightGradient& op, const DenseRows& out, const Context& context);

// Waits for the number of distinct columns, calls `allocate` with it, and fills what that returns.
void sparse_weight_gradient(const WeightGradient& op, const AllocateRows& allocate,
                            const Context& context);

void values_gradient(const ValuesGradient& op, const Context& context);

void update(const Update& op, const Context& context);

void catch_up(const CatchUp& op, const Context& context);

}  // namespace sl::cuda
