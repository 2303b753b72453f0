#pragma once

#include "core/operations.h"
#include "cpu/rows.h"

namespace sl::cpu {

// The row-sparse gradient by kernels/sum_in_ranges.h. If a row is too far from sorted for that, or
// has a bad index, this returns false before it allocates. Throws MalformedBatch.
bool try_summing_in_ranges(const WeightGradient& op, const Rows& x, const AllocateRows& allocate,
                           int threads);

}  // namespace sl::cpu
