#pragma once

#include "cpu/kernels/table.h"

namespace sl::cpu {

// Chooses the plan's blocking and prefetching, and runs it. The weight gradient uses this too.
void run_forward(ForwardPlan plan, int threads);

}  // namespace sl::cpu
