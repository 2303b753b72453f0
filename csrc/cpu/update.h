#pragma once

#include "core/operations.h"
#include "cpu/base/range.h"
#include "cpu/context.h"
#include "cpu/kernels/table.h"

namespace sl::cpu {

// The step on a gradient that is given as its factors. Throws MalformedBatch.
void update_from_factors(const Update& op, const Context& context);

// One thread's share of any step. It also stamps the rows at these positions of the gradient.
void update_part(UpdatePlan op, Range part, Range positions);

}  // namespace sl::cpu
