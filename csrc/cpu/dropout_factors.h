#pragma once

#include <cstdint>

#include "core/views.h"
#include "cpu/context.h"

namespace sl::cpu {

// Sets each element of `out` to zero with probability p, which is in [0, 1), and otherwise to
// 1 / (1 - p). The choice depends only on the seed and the element's position.
void dropout_factors(const Array& out, double p, uint64_t seed, const Context& context);

}  // namespace sl::cpu
