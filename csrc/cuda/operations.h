// The CUDA back end. Each function only queues work on the context's stream. A bad column gives
// NaN in its row of the product and in its value's gradient, and adds nothing to the weight's.
// Bad offsets give meaningless numbers. Neither leads out of bounds.
#pragma once

#include <functional>

#include "core/update.h"
#include "cuda/context.h"

namespace sl::cuda {

void forward(const Forward& op, const Context& context);

// `out` has a row for every feature and must hold zeros.
void weight_gradient(const WeightGradient& op, const Matrix& out, const Context& context);

// Queues the writing of the number of distinct columns to `count`, then calls `allocate`, which
// is to wait for that number, and fills what it returns.
void sparse_weight_gradient(const WeightGradient& op, int32_t* count,
                            const std::function<RowSparse()>& allocate, const Context& context);

void values_gradient(const ValuesGradient& op, const Context& context);

void update(const Update& op, const Context& context);

void catch_up(const CatchUp& op, const Context& context);

}  // namespace sl::cuda
