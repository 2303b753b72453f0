#include "cpu/kernels/entry_points.h"

namespace sl::cpu::SL_ISA {

#define SL_NAME(name, ...) name,
extern constinit const Kernels table{SL_EACH_KERNEL(SL_NAME)};

}  // namespace sl::cpu::SL_ISA
