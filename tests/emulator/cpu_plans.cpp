// Gives the tests the shipped choice of CPU strategies, and of C++ types.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "cpu/contest.h"
#include "cpu/plan.h"
#include "cpu/sharing.h"

namespace py = pybind11;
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

// The cost of each call, when `time_of(method, is_parallel, streams, reach)` says what it takes.
std::vector<double> contest(const py::function& time_of, int calls, uint8_t reach_of_blocks) {
  const Methods methods = Methods().add_if(true, Method::kRows).add_if(true, Method::kBlocks);
  Contest contest(
      {{Method::kRows, true, false, 2}, methods, methods, true, true, {2, reach_of_blocks}});
  std::vector<double> times;
  for (int call = 0; call < calls; ++call) {
    const Strategy next = contest.next();
    const char* method = kMethodNames[static_cast<int>(next.method)];
    times.push_back(time_of(method, next.is_parallel, next.streams, next.reach).cast<double>());
    contest.record(next, times.back());
  }
  return times;
}

// Whether each call shares its work. A letter of `calls` is 's' for a step, and otherwise names the
// weight of a forward pass. `time_of(letter, is_shared)` says what passes until the next.
std::vector<bool> sharing(const std::string& calls, const py::function& time_of) {
  Sharing sharing;
  std::vector<bool> choices;
  double now = 0;
  for (const char call : calls) {
    Problem problem{};
    problem.operation = call == 's' ? Operation::kUpdateOfTouchedRows : Operation::kForward;
    problem.width = static_cast<unsigned char>(call);
    sharing.note_call(problem, now);
    choices.push_back(sharing.is_on());
    now += time_of(call, sharing.is_on()).cast<double>();
  }
  return choices;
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
  module.def("contest", contest, py::arg(), py::arg(), py::arg("reach_of_blocks") = 2);
  module.def("sharing", sharing);
  module.def("bucket_shift", [](int32_t nnz, int64_t features) {
    return plan_bucket_shift(rows_of({0, nnz}, features));
  });
  module.def("ranks_with_bitmap", ranks_with_bitmap);

  const auto bytes = [](auto zero) { return sizeof(zero); };
  module.def("with_real_type", [=](Type type) { return with_real_type(type, bytes); });
  module.def("with_sum_type", [=](Type type) { return with_sum_type(type, bytes); });
  module.def("with_index_type", [=](Type type) { return with_index_type(type, bytes); });
}
