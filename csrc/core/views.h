// Non-owning views of contiguous memory.
#pragma once

#include <cstdint>

#include "core/compiler.h"
#include "core/element.h"

namespace sl {

struct Array {
  void* data;
  Type type;
  int64_t size;

  template <class T>
  SL_INLINE T* as() const {
    return static_cast<T*>(data);
  }
};

struct Matrix {
  void* data;
  Type type;
  int64_t rows;
  int64_t width;

  template <class T>
  SL_INLINE T* row(int64_t index) const {
    return static_cast<T*>(data) + index * width;
  }
  int64_t row_bytes() const { return width * size_of(type); }
  int64_t bytes() const { return rows * row_bytes(); }
};

// A CSR matrix. The arrays' sizes are consistent; the numbers in `offsets` and `indices` are the
// caller's, and no kernel trusts them.
struct Batch {
  Array offsets;
  Array indices;
  Array values;
  int64_t features;

  SL_INLINE int64_t rows() const { return offsets.size - 1; }
  SL_INLINE int64_t nnz() const { return indices.size; }
};

}  // namespace sl
