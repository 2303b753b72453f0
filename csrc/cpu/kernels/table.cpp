// The one source file that is compiled for each instruction set.
#include "cpu/kernels/table.h"

#include "cpu/kernels/buckets.h"
#include "cpu/kernels/catch_up.h"
#include "cpu/kernels/forward.h"
#include "cpu/kernels/scatter.h"
#include "cpu/kernels/sum_bucket.h"
#include "cpu/kernels/sum_in_ranges.h"
#include "cpu/kernels/sum_rows.h"
#include "cpu/kernels/update.h"
#include "cpu/kernels/validate.h"
#include "cpu/kernels/values_gradient.h"

namespace sl::cpu::SL_ISA {

extern constinit const Kernels table{
    .copy_offsets = copy_offsets,
    .indices_in_range = indices_in_range,
    .forward = forward,
    .scatter = scatter,
    .values_gradient = values_gradient,
    .sum_rows = sum_rows,
    .count_by_bucket = count_by_bucket,
    .move_to_buckets = move_to_buckets,
    .rank = rank,
    .sum_bucket = sum_bucket,
    .mark_range = mark_range,
    .sum_range = sum_range,
    .update = update,
    .catch_up = catch_up,
};

}  // namespace sl::cpu::SL_ISA
