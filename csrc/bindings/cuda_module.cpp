// sparse_linear._cuda. Each function checks its arguments, releases the GIL and queues kernels.
#include <pybind11/pybind11.h>

#include "bindings/cuda_call.h"
#include "bindings/optimizer_arguments.h"
#include "cuda/operations.h"

namespace py = pybind11;

namespace sl::bindings {
namespace {

void forward(handle offsets, handle indices, handle values, handle weight, handle bias, handle out,
             double alpha, double beta, const py::tuple& place) {
  CudaCall call(place);
  const Forward op = call.read.forward(offsets, indices, values, weight, bias, out, alpha, beta);
  call.run([&](const cuda::Context& context) { cuda::forward(op, context); });
}

void weight_gradient(handle offsets, handle indices, handle values, int64_t features,
                     handle upstream, handle out, double alpha, const py::tuple& place) {
  CudaCall call(place);
  const auto op = call.read.weight_gradient(offsets, indices, values, features, upstream, alpha);
  const Matrix view = call.read.matrix(out, "out", op.upstream.type, features, op.upstream.width);
  call.run([&](const cuda::Context& context) { cuda::weight_gradient(op, view, context); });
}

// Returns the tensors that allocate() gave, filled in. It reads their length from `count`.
py::tuple sparse_weight_gradient(handle offsets, handle indices, handle values, int64_t features,
                                 handle upstream, handle count, const py::function& allocate,
                                 double alpha, const py::tuple& place) {
  CudaCall call(place);
  const auto op = call.read.weight_gradient(offsets, indices, values, features, upstream, alpha);
  auto* counter = call.read.array(count, "count", Type::kInt32, 1).as<int32_t>();
  py::tuple tensors;
  const auto allocate_views = [&] {
    const py::gil_scoped_acquire locked;
    tensors = allocate();
    const int64_t size = call.read.matrix(tensors[0], "columns").width;
    return call.read.row_sparse(tensors[0], tensors[1], op.upstream.type, size, op.upstream.width);
  };
  call.run([&](const cuda::Context& context) {
    cuda::sparse_weight_gradient(op, counter, allocate_views, context);
  });
  return tensors;
}

void values_gradient(handle offsets, handle indices, handle upstream, handle weight, handle out,
                     double alpha, const py::tuple& place) {
  CudaCall call(place);
  const auto op = call.read.values_gradient(offsets, indices, upstream, weight, out, alpha);
  call.run([&](const cuda::Context& context) { cuda::values_gradient(op, context); });
}

void update(const py::tuple& trained, handle columns, handle rows, const py::tuple& rule,
            bool every_row, const py::tuple& place) {
  CudaCall call(place);
  const Update op = read_update(call.read, trained, columns, rows, rule, every_row);
  call.run([&](const cuda::Context& context) { cuda::update(op, context); });
}

void catch_up(const py::tuple& trained, handle indices, handle stamps, handle drifts, int32_t steps,
              int32_t mark, const py::tuple& place) {
  CudaCall call(place);
  const CatchUp op = read_catch_up(call.read, trained, indices, stamps, drifts, steps, mark);
  call.run([&](const cuda::Context& context) { cuda::catch_up(op, context); });
}

}  // namespace
}  // namespace sl::bindings

PYBIND11_MODULE(_cuda, module) {
  using namespace sl;
  dlpack::connect();
  module.def("forward", bindings::forward);
  module.def("weight_gradient", bindings::weight_gradient);
  module.def("sparse_weight_gradient", bindings::sparse_weight_gradient);
  module.def("values_gradient", bindings::values_gradient);
  module.def("update", bindings::update);
  module.def("catch_up", bindings::catch_up);
  module.def("build_description", cuda::build_description);
}
