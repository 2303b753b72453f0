// The order in which an output's terms are added depends only on its row and on the width. However
// the work is cut up, every element therefore gets the same bits.
#include <algorithm>

#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/forward_sweep.h"
#include "cpu/kernels/forward_tile.h"

namespace sl::cpu::SL_ISA {
namespace {

// The loops prefetch for later entries only, which in a small batch leaves out too many.
template <class Weight>
void prefetch_first_entries(const ForwardPlan& plan, Range rows, Range outputs) {
  if (plan.x.nnz() > 32 * plan.prefetch_distance) return;
  const int64_t first = plan.x.offsets[rows.begin];
  const int64_t end = std::min<int64_t>(plan.x.offsets[rows.end], first + plan.prefetch_distance);
  for (int64_t k = first; k < end; ++k) {
    prefetch_row(plan.weight.row<Weight>(0) + outputs.begin, column_at<AnyIndex>(plan.x, k),
                 plan.weight.width, outputs.size() * sizeof(Weight));
  }
}

// Each method is compiled apart, so that its loops have all the registers.
template <class Kernel, class Shape>
SL_APART bool forward_rows(const ForwardPlan& plan, Range rows, Range outputs, Shape tile) {
  return Kernel(plan, outputs, tile).whole_rows(rows);
}

template <class T>
SL_APART bool forward_sweeps(const ForwardPlan& plan, Range rows, Range outputs) {
  const Stretches<T, ForwardSweep<T>::kMostVectors> sweeps(outputs);
  for (int64_t i = 0; i < sweeps.count(); ++i) {
    if (!ForwardSweep<T>(plan, sweeps[i]).whole_rows(rows)) return false;
  }
  return true;
}

// A few rows at a time take every tile, while the pages that they read are still at hand.
Range group_from(int64_t row, int64_t end, const int32_t* offsets) {
  constexpr int64_t kEntriesInAGroup = 128;
  Range group{row, row + 1};
  while (group.end < end && offsets[group.end] - offsets[row] < kEntriesInAGroup) ++group.end;
  return group;
}

template <class T, class Weight>
bool forward_typed(const ForwardPlan& plan, Range rows, Range outputs) {
  prefetch_first_entries<Weight>(plan, rows, outputs);
  if constexpr (std::is_same_v<T, Weight>) {
    if (plan.method == Method::kSweeps) return forward_sweeps<T>(plan, rows, outputs);
  }
  const bool takes_groups = Stretches<T, kWidestTile<T>>(outputs).count() > 1;
  for (Range group{rows.begin, rows.begin}; group.end < rows.end;) {
    group = takes_groups ? group_from(group.end, rows.end, plan.x.offsets) : rows;
    const auto run = [&]<class Index, class Shape>(Index, Range own, Shape tile) {
      return forward_rows<ForwardTile<T, Index, Shape, Weight>>(plan, group, own, tile);
    };
    if (!for_each_tile<T, Weight>(plan.x, outputs, run)) return false;
  }
  return true;
}

}  // namespace

bool forward(const ForwardPlan& plan, Range rows, Range outputs) {
  const auto of_reals = [&]<class T>(T) { return forward_typed<T, T>(plan, rows, outputs); };
  const bool is_done = plan.weight.type == Type::kInt8
                           ? forward_typed<float, int8_t>(plan, rows, outputs)
                           : with_real_type(plan.out.type, of_reals);
  if (plan.streams) finish_streaming();
  return is_done;
}

}  // namespace sl::cpu::SL_ISA
