#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/vector.h"

namespace sl::cpu::SL_ISA {

#define SL_NAME(name, ...) name,
extern constinit const Kernels table{sizeof(Floats), SL_EACH_KERNEL(SL_NAME)};

}  // namespace sl::cpu::SL_ISA
