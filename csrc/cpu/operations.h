// The CPU back end. Each function throws MalformedBatch rather than follow a bad offset or index,
// and gives the same bits for any number of threads.
#pragma once

#include "core/operations.h"
#include "cpu/context.h"
#include "cpu/rows.h"

namespace sl::cpu {

void validate(const Array& offsets, const Array& indices, int64_t features, const Context& context);

void forward(const Forward& op, const Context& context);

// Writes every row of `out`.
void weight_gradient(const WeightGradient& op, const Matrix& out, const Context& context);

// Calls `allocate` once, with the number of distinct columns, and fills what it returns.
void sparse_weight_gradient(const WeightGradient& op, const AllocateRows& allocate,
                            const Context& context);

void values_gradient(const ValuesGradient& op, const Context& context);

// out = beta * the sum of the rows of `upstream`. The same pass fills `copy` with them, if given.
void bias_gradient(const Matrix& upstream, const Array& out, double beta, const Context& context,
                   void* copy = nullptr);

// Whether int64 ids are distinct, in order, and all in [0, rows).
bool is_ascending(const Array& row_ids, int64_t rows);

// How many distinct columns there are, or `most` if that is fewer.
int64_t count_columns(const Array& indices, int64_t features, int64_t most);

// Python has checked the row ids, with is_ascending. One gone bad since is passed over.
void update(const Update& op, const Context& context);

void catch_up(const CatchUp& op, const Context& context);

}  // namespace sl::cpu
