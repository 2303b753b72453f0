// The gradient of a small, narrow weight, from a batch that has many entries for each feature.
// Each part of the batch's rows gets sums of its own, so no thread reads another's entries.
#pragma once

#include "cpu/operations.h"
#include "cpu/plan.h"

namespace sl::cpu {

// With Sign::kMarks, `marks` gets a bit for each touched row, and the result is their number.
// Throws MalformedBatch.
int64_t sum_in_parts(const Rows& x, const Matrix& upstream, void* dense, Sign sign, uint64_t* marks,
                     int threads);

void sum_touched_in_parts(const Rows& x, const Matrix& upstream, const AllocateRows& allocate,
                          int threads);

}  // namespace sl::cpu
