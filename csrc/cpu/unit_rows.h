#pragma once

#include "cpu/context.h"
#include "cpu/rows.h"

namespace sl::cpu {

// The values of `x`, with each row scaled to a p-norm of one. Throws MalformedBatch.
void unit_rows(const Batch& x, double p, const Array& out, const Context& context);

}  // namespace sl::cpu
