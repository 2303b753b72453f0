// sparse_linear._cuda
#include <pybind11/pybind11.h>

#include "bindings/cuda_call.h"
#include "bindings/operations.h"
#include "cuda/operations.h"

PYBIND11_MODULE(_cuda, module) {
  using namespace sl;
  bindings::bind_operations<bindings::CudaCall>(module);
  module.def("build_description", cuda::build_description);
}
