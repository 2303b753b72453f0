#pragma once

#include "cpu/kernels/table.h"

namespace sl::cpu {

// The weight gradient uses this too. The width must not be 0.
void run_forward(ForwardPlan plan, const Strategy& strategy, const Context& context);

}  // namespace sl::cpu
