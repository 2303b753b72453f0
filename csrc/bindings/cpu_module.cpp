// sparse_linear._cpu: the operations that every device has, and what only the host does.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/copies.h"
#include "bindings/cpu_call.h"
#include "bindings/forms.h"
#include "bindings/labels.h"
#include "bindings/operations.h"
#include "bindings/product.h"
#include "bindings/repeated_step.h"
#include "bindings/results.h"
#include "bindings/whole_steps.h"
#include "cpu/base/system.h"
#include "cpu/base/threads.h"
#include "cpu/dropout_factors.h"
#include "cpu/gather_rows.h"
#include "cpu/history.h"
#include "cpu/instruction_set.h"
#include "cpu/operations.h"
#include "cpu/tuner.h"
#include "cpu/unit_rows.h"

namespace py = pybind11;

namespace sl::bindings {
namespace {

void validate(handle offsets, handle indices, int64_t features) {
  const CpuCall call;
  const Batch x = call.read.structure(offsets, indices, features);
  call.run([&](const auto& context) { cpu::validate(x.offsets, x.indices, features, context); });
}

// Also checks that the arrays are vectors that fit each other and the shape.
void validate_all(handle offsets, handle indices, handle values, int64_t rows, int64_t features) {
  const Arguments read;
  const Batch x = read.structure(offsets, indices, features);
  for (const handle array : {offsets, indices, values})
    require(dlpack::borrow(array).dimensions == 1, "each array", "be a vector");
  require(x.rows() == rows && read.matrix(values, "values").width == x.nnz(), "the arrays", "fit");
  validate(offsets, indices, features);
}

void dropout_factors(handle out, double p, int64_t seed) {
  const CpuCall call;
  const Matrix view = call.read.real_matrix(out, "out");
  const Array factors = call.read.array(out, "out", view.type, view.width);
  require(p >= 0 && p < 1, "p", "be at least 0 and below 1");
  call.run([&](const auto& context) { cpu::dropout_factors(factors, p, seed, context); });
}

void unit_rows(handle offsets, handle indices, handle values, handle out, double p) {
  const CpuCall call;
  const Type type = call.read.real_matrix(values, "values").type;
  require(type == sum_type(type), "values", "be float32 or float64");
  const Batch x = call.read.batch(offsets, indices, values, 0, type);
  const Array scaled = call.read.array(out, "out", type, x.nnz());
  call.run([&](const auto& context) { cpu::unit_rows(x, p, scaled, context); });
}

py::object equal_shares(handle offsets, handle indices, handle like) {
  const CpuCall call;
  const Type type = Arguments::type_of(dlpack::borrow(like), "like");
  require(is_real(type) && type == sum_type(type), "like", "be float32 or float64");
  const Batch x = call.read.structure(offsets, indices, 0);
  const Pooled shares = new_pooled({type, {x.nnz()}});
  call.run([&](const auto& /*context*/) { cpu::equal_shares(x, {shares.data, type, x.nnz()}); });
  return shares.tensor;
}

cpu::Bytes bytes_of(handle vector, const char* name) {
  const dlpack::Tensor tensor = dlpack::borrow(vector);
  require(Arguments().is_on_device(tensor.device) && tensor.dimensions == 1, name,
          "be a CPU vector");
  const int64_t size = tensor.shape[0];
  require(size == 0 || (Arguments::is_contiguous(tensor) && tensor.data != nullptr), name,
          "be contiguous");
  require(tensor.type_bits % 8 == 0, name, "have elements of whole bytes");
  return {static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
          int64_t{tensor.type_bits} / 8 * tensor.type_lanes, size};
}

// Returns the indices and values that allocate(count of entries) gave, filled in.
py::tuple gather_rows(handle offsets, handle indices, handle values, handle rows,
                      handle out_offsets, const py::function& allocate) {
  const Arguments read;
  const cpu::Entries source{bytes_of(indices, "indices"), bytes_of(values, "values")};
  require(source.indices.size == source.values.size, "values", "be as many as the indices");
  const Array all_offsets = read.index_array(offsets, "offsets");
  require(all_offsets.size > 0, "offsets", "not be empty");
  const Array chosen = read.array(rows, "rows", Type::kInt64, read.matrix(rows, "rows").width);
  auto* ends = read.array(out_offsets, "out_offsets", Type::kInt64, chosen.size + 1).as<int64_t>();
  py::tuple tensors;
  const auto allocate_views = [&](int64_t count) {
    const py::gil_scoped_acquire locked;
    tensors = allocate(count);
    const auto like = [&](const cpu::Bytes& model, handle tensor) {
      const cpu::Bytes view = bytes_of(tensor, "out");
      require(view.size == count && view.element_size == model.element_size, "out", "fit the rows");
      return view;
    };
    return cpu::Entries{like(source.indices, tensors[0]), like(source.values, tensors[1])};
  };
  {
    const py::gil_scoped_release unlocked;
    cpu::gather_rows(all_offsets, source, chosen, ends, allocate_views);
  }
  return tensors;
}

bool is_ascending(handle row_ids, int64_t rows) {
  const Arguments read;
  const int64_t count = read.matrix(row_ids, "row_ids").width;
  return cpu::is_ascending(read.array(row_ids, "row_ids", Type::kInt64, count), rows);
}

int64_t count_columns(handle indices, int64_t features, int64_t most) {
  require(in_range(features, kMaxExtent + 1), "features", "be at most 2^31 - 1");
  return cpu::count_columns(Arguments().index_array(indices, "indices"), features, most);
}

void pin_strategy(std::optional<int> method, std::optional<bool> is_parallel,
                  std::optional<bool> streams, std::optional<int> reach) {
  require(in_range(method.value_or(0), std::ssize(cpu::kMethodNames)), "method", "be known");
  require(in_range(reach.value_or(0), cpu::kLongestReach + 1), "reach", "be from 0 to 3");
  cpu::Pin pin{{}, is_parallel, streams, reach};
  if (method) pin.method = static_cast<cpu::Method>(*method);
  cpu::pin_strategy(pin);
}

py::list chosen_strategies() {
  py::list choices;
  for (const auto& [problem, strategy, calls] : cpu::chosen_strategies()) {
    choices.append(py::make_tuple(cpu::kOperationNames[static_cast<int>(problem.operation)],
                                  kTypeNames[static_cast<int>(problem.type)], problem.width,
                                  problem.features_scale, problem.rows_scale, problem.entries_scale,
                                  problem.threads, calls,
                                  cpu::kMethodNames[static_cast<int>(strategy.method)],
                                  strategy.is_parallel, strategy.streams, strategy.reach));
  }
  return choices;
}

void advise_huge_pages(handle tensor) {
  const Matrix view = Arguments().matrix(tensor, "tensor");
  cpu::advise_huge_pages(view.data, view.bytes());
}

}  // namespace
}  // namespace sl::bindings

PYBIND11_MODULE(_cpu, module) {
  using namespace sl;
  using cpu::History;
  bindings::bind_operations<bindings::CpuCall>(module);
  bindings::bind_labels(module);
  bindings::bind_forms(module);
  bindings::bind_copies(module);
  bindings::bind_results(module);
  bindings::bind_product(module);
  py::register_exception<cpu::MalformedBatch>(module, "MalformedBatch", PyExc_ValueError);

  module.def("update_all", bindings::update_all);
  module.def("repeat_step", bindings::repeat_step);
  module.def("validate", bindings::validate);
  module.def("validate_all", bindings::validate_all);
  module.def("dropout_factors", bindings::dropout_factors);
  module.def("unit_rows", bindings::unit_rows);
  module.def("equal_shares", bindings::equal_shares);
  module.def("gather_rows", bindings::gather_rows);
  module.def("is_ascending", bindings::is_ascending);
  module.def("count_columns", bindings::count_columns);
  module.def("read_count", [](py::handle counter) {
    bindings::require(!counter.is_none(), "a step counter", "be a tensor");
    return *bindings::read_counter(counter);
  });

  py::class_<History>(module, "History", py::buffer_protocol())
      .def(py::init())
      .def("record",
           [](History& history, const py::tuple& rule, const py::function& take_step) {
             return history.record(bindings::read_rule(rule), [&] { take_step(); });
           })
      .def("close", &History::close)
      .def_property_readonly("steps", &History::steps)
      .def_buffer([](History& history) {
        return py::buffer_info(reinterpret_cast<double*>(history.drifts()),
                               History::kMostSteps * bindings::kDriftNumbers);
      });

  module.attr("methods") = std::vector(std::begin(cpu::kMethodNames), std::end(cpu::kMethodNames));
  module.def("pin_strategy", bindings::pin_strategy);
  module.def("measure_strategies", [] { cpu::pin_strategy({}); });
  module.def("chosen_strategies", bindings::chosen_strategies);

  module.def("allow_instruction_sets", cpu::allow_instruction_sets);
  module.def("instruction_sets", cpu::instruction_sets);
  module.def("instruction_set", cpu::instruction_set);
  module.def("use_instruction_set", cpu::use_instruction_set);
  module.def("advise_huge_pages", bindings::advise_huge_pages);
  module.def("use_thread_pool", cpu::use_thread_pool);
}
