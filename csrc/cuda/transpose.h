#pragma once

#include "core/views.h"
#include "cuda/context.h"
#include "cuda/operations.h"

namespace sl::cuda {

// A batch by its distinct columns, in workspace memory. A column's entries keep their stored order.
struct Transposed {
  Batch x;               // with room for as many rows as there could be distinct columns
  const int32_t* count;  // how many there are
  uint32_t* columns;     // which they are, ascending
};

// Half of a transposition: the entries are sorted and the columns counted, but no more is written.
struct SortedEntries {
  Batch source;
  const uint32_t* keys;
  const uint64_t* items;
  Transposed out;
};

// `x` must have rows, entries and features. With a null `count`, that too goes in the workspace.
SortedEntries sort_by_column(const Batch& x, int32_t* count, const Context& context);

// The other half. It also fills those of `ids` that it is given.
Transposed transpose(const SortedEntries& sorted, const PaddedIds& ids, const Context& context);

}  // namespace sl::cuda
