#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/forward_tile.h"

namespace sl::cpu::SL_ISA {
namespace {

template <class T, class Index, class Shape>
SL_APART bool add_to_tile(const ForwardPlan& plan, const ColumnBlock& block, Range rows,
                          Range slice, Range outputs, Shape tile) {
  using Kernel = ForwardTile<T, Index, Shape, T>;
  if constexpr (Kernel::kTurns == 1) {
    return Kernel(plan, outputs, tile)
        .add_block(block, rows, outputs.begin - slice.begin, outputs.end == slice.end);
  } else {
    return false;  // no plan offers blocks for so few outputs
  }
}

}  // namespace

// `rows` count from the first of the block's group.
bool forward_block(const ForwardPlan& plan, const ColumnBlock& block, Range rows, Range slice) {
  const bool is_done = with_real_type(plan.out.type, [&]<class T>(T) {
    return for_each_tile<T, T>(plan.x, slice, [&]<class Index>(Index, Range outputs, auto tile) {
      return add_to_tile<T, Index>(plan, block, rows, slice, outputs, tile);
    });
  });
  if (plan.streams && block.end == plan.x.features) finish_streaming();
  return is_done;
}

}  // namespace sl::cpu::SL_ISA
