// The one source file that is compiled for each instruction set.
#include "cpu/kernels/table.h"

#include "cpu/kernels/forward.h"
#include "cpu/kernels/optimizer.h"
#include "cpu/kernels/rank.h"
#include "cpu/kernels/scatter.h"
#include "cpu/kernels/sum_rows.h"
#include "cpu/kernels/validate.h"
#include "cpu/kernels/values_gradient.h"

namespace sl::cpu::SL_ISA {

extern constinit const Kernels table{
    .copy_offsets = copy_offsets,
    .copy_indices = copy_indices,
    .indices_in_range = indices_in_range,
    .forward = forward,
    .scatter = scatter,
    .values_gradient = values_gradient,
    .sum_rows = sum_rows,
    .count_members = count_members,
    .list_members = list_members,
    .rank = rank,
    .update = update,
    .catch_up = catch_up,
};

}  // namespace sl::cpu::SL_ISA
