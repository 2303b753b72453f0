#pragma once

#include "core/views.h"
#include "cuda/context.h"

namespace sl::cuda {

// A batch by its distinct columns, in workspace memory. A column's entries keep their stored order.
struct Transposed {
  Batch x;                  // with room for as many rows as there could be distinct columns
  const int32_t* count;     // how many there are
  const uint32_t* columns;  // which they are, ascending
};

// `x` must have rows, entries and features. With a null `count`, that too goes in the workspace.
Transposed transpose(const Batch& x, int32_t* count, const Context& context);

// Copies the first columns, as many as `out` has room for, into int64.
void copy_columns(const Transposed& transposed, const Array& out, const Context& context);

}  // namespace sl::cuda
