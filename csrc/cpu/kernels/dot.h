#pragma once

#include "cpu/kernels/vector.h"

namespace sl::cpu::SL_ISA {

// The dot product of `size` >= 1 elements.
template <class T>
SL_INLINE Sum<T> dot(const T* a, const T* b, int64_t size) {
  const int64_t body = (size - 1) & ~(kLanes<T> - 1);
  const FirstLanes tail = first_lanes<T>(static_cast<int>(size - body));
  // Two sums hide the latency of the multiply-add.
  Vector<T> even = load(a + body, tail) * load(b + body, tail);
  Vector<T> odd{};
  int64_t i = 0;
  for (; i + kLanes<T> < body; i += 2 * kLanes<T>) {
    even = multiply_add(load(a + i), load(b + i), even);
    odd = multiply_add(load(a + i + kLanes<T>), load(b + i + kLanes<T>), odd);
  }
  if (i < body) odd = multiply_add(load(a + i), load(b + i), odd);
  return sum_lanes(even + odd);
}

}  // namespace sl::cpu::SL_ISA
