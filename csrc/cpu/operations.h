// The CPU back end. Each function throws MalformedBatch rather than follow a bad offset or index,
// and gives the same bits for any number of threads.
#pragma once

#include <functional>

#include "core/update.h"
#include "cpu/rows.h"

namespace sl::cpu {

void validate(const Array& offsets, const Array& indices, int64_t features, int threads);

void forward(const Forward& op, int threads);

// `out` has a row for every feature and must hold zeros.
void weight_gradient(const WeightGradient& op, const Matrix& out, int threads);

// Calls `allocate` once, with the number of distinct columns, and fills what it returns.
void sparse_weight_gradient(const WeightGradient& op,
                            const std::function<RowSparse(int64_t)>& allocate, int threads);

void values_gradient(const ValuesGradient& op, int threads);

// out = beta * the sum of the rows of `upstream`
void bias_gradient(const Matrix& upstream, const Array& out, double beta, int threads);

// Whether int64 columns are distinct, in order, and all in [0, rows).
bool is_ascending(const Array& columns, int64_t rows);

// Python has checked the columns, with is_ascending. One gone bad since is passed over.
void update(const Update& op, int threads);

void catch_up(const CatchUp& op, int threads);

}  // namespace sl::cpu
