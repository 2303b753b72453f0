#pragma once

#include "cpu/kernels/table.h"

namespace sl::cpu {

// Chooses the plan's strategy, and runs it. The weight gradient uses this too.
void run_forward(ForwardPlan plan, const Context& context);

}  // namespace sl::cpu
