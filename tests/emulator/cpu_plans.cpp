// Gives the tests the shipped choice of CPU strategies, and of C++ types.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <vector>

#include "cpu/plan.h"

namespace py = pybind11;
using namespace py::literals;
using namespace sl;
using namespace sl::cpu;

namespace {

using Offsets = std::vector<int32_t>;

Rows rows_of(const Offsets& offsets, int64_t features) {
  return {offsets.data(),
          std::ssize(offsets) - 1,
          {nullptr, Type::kInt32, offsets.back()},
          {},
          features};
}

py::dict forward(const Offsets& offsets, int64_t features, int64_t width, uintptr_t address,
                 int threads, int64_t cache_bytes) {
  const Rows x = rows_of(offsets, features);
  const Matrix weight{nullptr, Type::kFloat32, features, width};
  const Matrix out{bit_cast<void*>(address), Type::kFloat32, x.count, width};
  const ForwardStrategy plan = plan_forward(x, weight, out, {threads, cache_bytes});
  return py::dict("threads"_a = plan.threads, "slices"_a = plan.slices,
                  "block_columns"_a = plan.block_columns,
                  "prefetch_distance"_a = plan.prefetch_distance, "sweeps"_a = plan.sweeps,
                  "bypasses_cache"_a = plan.bypasses_cache);
}

py::tuple weight_gradient(const Offsets& offsets, int64_t features, Type type, int64_t width,
                          double alpha, bool is_dense, int threads, int64_t cache_bytes) {
  const Rows x = rows_of(offsets, features);
  const auto plan = plan_weight_gradient(x, {nullptr, type, x.count, width}, alpha, is_dense,
                                         {threads, cache_bytes});
  return py::make_tuple(plan.summing, plan.threads);
}

}  // namespace

PYBIND11_MODULE(_cpu_plans, module) {
  py::enum_<Type>(module, "Type")
      .value("float16", Type::kFloat16)
      .value("bfloat16", Type::kBFloat16)
      .value("float32", Type::kFloat32)
      .value("float64", Type::kFloat64)
      .value("int32", Type::kInt32)
      .value("int64", Type::kInt64);
  py::enum_<Summing>(module, "Summing")
      .value("scatter", Summing::kScatter)
      .value("in_buckets", Summing::kInBuckets)
      .value("transposed", Summing::kTransposed);
  module.def("forward", forward);
  module.def("weight_gradient", weight_gradient);
  module.def("bucket_shift", [](int32_t nnz, int64_t features) {
    return plan_bucket_shift(rows_of({0, nnz}, features));
  });
  module.def("sums_in_ranges", [](const std::vector<int32_t>& offsets, int64_t features,
                                  int64_t width, int threads, int64_t cache_bytes) {
    const Rows x = rows_of(offsets, features);
    return sums_in_ranges(x, {nullptr, Type::kFloat32, x.count, width}, threads, cache_bytes);
  });
  module.def("ranks_with_bitmap", ranks_with_bitmap);

  const auto bytes = [](auto zero) { return sizeof(zero); };
  module.def("with_real_type", [=](Type type) { return with_real_type(type, bytes); });
  module.def("with_sum_type", [=](Type type) { return with_sum_type(type, bytes); });
  module.def("with_index_type", [=](Type type) { return with_index_type(type, bytes); });
}
