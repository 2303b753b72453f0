// Gives the tests the shipped launch planning.
#include <pybind11/pybind11.h>

#include "cuda/plan.h"

namespace py = pybind11;
using namespace py::literals;
using namespace sl::cuda;

namespace {

Packing float32_packing(int64_t width, uintptr_t address) {
  return plan_packing(sl::Type::kFloat32, width, {sl::bit_cast<void*>(address)});
}

}  // namespace

PYBIND11_MODULE(_plans, module) {
  module.def("forward", [](int64_t rows, int64_t nnz, int64_t width, uintptr_t address) {
    const ForwardPlan plan = plan_forward(rows, nnz, width, float32_packing(width, address));
    return py::dict("pack"_a = plan.pack, "width_lanes"_a = plan.team.width_lanes(),
                    "entry_lanes"_a = plan.team.entry_lanes(), "slabs"_a = plan.slabs,
                    "tile"_a = plan.tile, "tiles"_a = plan.tiles,
                    "row_teams"_a = int64_t{plan.row_blocks} * plan.team.in_block(),
                    "tile_warps"_a = plan.tile_blocks * kWarpsInBlock,
                    "partial_packs"_a = plan.partial_packs());
  });
  module.def("entries_of_values_gradient", [](int64_t nnz, int64_t width) {
    const auto plan = plan_values_gradient(nnz, width, float32_packing(width, 0));
    return plan.blocks * plan.team.in_block() * plan.entries_in_team;
  });
  module.def("checked_blocks", checked_blocks);
}
