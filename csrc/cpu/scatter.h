#pragma once

#include "cpu/plan.h"

namespace sl::cpu {

// The dense weight gradient, summed in `out` itself. Throws MalformedBatch.
void scatter(const Rows& x, const Matrix& upstream, const Matrix& out, const Strategy& strategy,
             const Context& context);

}  // namespace sl::cpu
