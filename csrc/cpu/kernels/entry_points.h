// One instruction set's kernels.
#pragma once

#include "cpu/kernels/table.h"

namespace sl::cpu::SL_ISA {

#define SL_DECLARE(name, result, ...) result name(__VA_ARGS__);
SL_EACH_KERNEL(SL_DECLARE)
#undef SL_DECLARE

}  // namespace sl::cpu::SL_ISA
