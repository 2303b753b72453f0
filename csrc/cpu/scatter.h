#pragma once

#include "cpu/plan.h"

namespace sl::cpu {

// Whether each row is sorted, which gives a thread one run of it.
bool do_columns_ascend(const Rows& x, int threads);

// The dense weight gradient, summed in `out` itself. Throws MalformedBatch.
void scatter(const Rows& x, const Matrix& upstream, const Matrix& out, const Strategy& strategy,
             const Context& context);

}  // namespace sl::cpu
