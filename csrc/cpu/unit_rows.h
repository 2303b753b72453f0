#pragma once

#include "cpu/context.h"
#include "cpu/rows.h"

namespace sl::cpu {

// The values of `x`, with each row scaled to a p-norm of one. Throws MalformedBatch.
void unit_rows(const Batch& x, double p, const Array& out, const Context& context);

// The same for values of one and p = 1, with which a product takes means.
void equal_shares(const Batch& x, const Array& out);

}  // namespace sl::cpu
