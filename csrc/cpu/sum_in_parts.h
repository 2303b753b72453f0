// The gradient of a small, narrow weight, from a batch that has many entries for each feature.
// Each part of the batch's rows gets sums of its own, so no thread reads another's entries.
#pragma once

#include "cpu/base/memory.h"
#include "cpu/kernels/table.h"
#include "cpu/operations.h"
#include "cpu/plan.h"

namespace sl::cpu {

class PartSums {
 public:
  // Throws MalformedBatch.
  PartSums(const Rows& x, const Matrix& upstream, Sign sign, int threads);

  // Writes the totals of some columns, from a multiple of 64, to their rows of `dense`. With
  // Sign::kMarks, `marks` gets a bit for each of those, and the result is how many were touched.
  int64_t add_up(Range columns, void* dense, uint64_t* marks) const;

 private:
  int64_t parts_;
  Matrix part_shape_;
  Sign sign_;
  int64_t marks_in_a_part_;
  Scratch<std::byte> sums_;
  Scratch<uint8_t> marks_;
};

void sum_touched_in_parts(const Rows& x, const Matrix& upstream, const AllocateRows& allocate,
                          int threads);

}  // namespace sl::cpu
