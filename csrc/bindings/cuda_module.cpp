// sparse_linear._cuda: the operations that every device has, and those that a graph needs.
#include <pybind11/pybind11.h>

#include "bindings/cuda_call.h"
#include "bindings/operations.h"
#include "cuda/operations.h"

namespace sl::bindings {
namespace {

// `out` is a PaddedRows, as in sparse_linear/_core/arguments.py.
void call_padded_weight_gradient(handle offsets, handle indices, handle values, int64_t features,
                                 handle upstream, const tuple& out, double alpha,
                                 CudaCall::Place place) {
  CudaCall call(place);
  const auto op =
      read_weight_gradient(call.read, offsets, indices, values, features, upstream, alpha);
  const int64_t size = cuda::most_columns(op.x);
  const RowSparse rows =
      call.read.row_sparse(out[0], out[1], op.upstream.type, size, op.upstream.width);
  const cuda::PaddedIds ids{rows.row_ids.as<int64_t>(), size};
  call.run([&](const auto& context) { padded_weight_gradient(op, ids, rows.values, context); });
}

cuda::Clock read_clock(const Arguments& read, handle lr, handle steps, const tuple& schedule) {
  const Type type = read.matrix(lr, "lr").type;
  require(type == Type::kFloat32 || type == Type::kFloat64, "lr", "be float32 or float64");
  const auto number = [&](size_t i) { return schedule[i].cast<double>(); };
  return {read.array(lr, "lr", type, 1),
          steps.is_none() ? nullptr : read.array(steps, "steps", Type::kFloat32, 1).as<float>(),
          {number(0), number(1), number(2), number(3), number(4), number(5) != 0}};
}

void call_update_by_clock(const tuple& tensors, const tuple& gradient, const tuple& rule,
                          bool every_row, handle lr, handle steps, const tuple& schedule,
                          CudaCall::Place place) {
  CudaCall call(place);
  const Update op = read_update(call.read, tensors, gradient, read_rule(rule), every_row);
  require_moments_of_rule(op);
  const cuda::Clock clock = read_clock(call.read, lr, steps, schedule);
  call.run([&](const auto& context) { update_by_clock(op, clock, context); });
}

}  // namespace
}  // namespace sl::bindings

PYBIND11_MODULE(_cuda, module) {
  using namespace sl;
  bindings::bind_operations<bindings::CudaCall, bindings::CudaCall::Place>(module);
  module.def("padded_weight_gradient", bindings::call_padded_weight_gradient);
  module.def("update_by_clock", bindings::call_update_by_clock);
  module.def("capture_id", [](uintptr_t stream) {
    return cuda::capture_id(
        {reinterpret_cast<void*>(stream)});  // NOLINT(performance-no-int-to-ptr)
  });
  module.def("build_description", cuda::build_description);
}
