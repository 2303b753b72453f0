#pragma once

#include "cpu/operations.h"
#include "cpu/plan.h"

namespace sl::cpu {

// Whether each row is sorted, which gives a thread one run of it.
bool do_columns_ascend(const Rows& x, int threads);

// The dense weight gradient, summed in `out` itself. Throws MalformedBatch.
void scatter(const Rows& x, const Matrix& upstream, const Matrix& out, const Strategy& strategy,
             const Context& context);

// The same for only the touched rows, where the features are few. Throws MalformedBatch.
void scatter_touched(const Rows& x, const Matrix& upstream, const AllocateRows& allocate,
                     const Strategy& strategy, const Context& context);

}  // namespace sl::cpu
