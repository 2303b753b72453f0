#pragma once

#include <cstddef>

#include "cpu/rows.h"

namespace sl::cpu {

// A batch by columns. The entries of a column keep their stored order.
class Transposed {
 public:
  // `x` must have int32 indices that are known to be in range, as TouchedColumns::compact gives.
  Transposed(const Rows& x, int threads);
  const Rows& rows() const { return rows_; }

 private:
  Scratch<int32_t> offsets_;
  Scratch<int32_t> indices_;
  Scratch<std::byte> values_;
  Rows rows_;
};

}  // namespace sl::cpu
