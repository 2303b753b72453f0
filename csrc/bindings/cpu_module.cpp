// sparse_linear._cpu. Each function checks its arguments, releases the GIL and calls down.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>

#include "bindings/optimizer_arguments.h"
#include "core/history.h"
#include "cpu/gather_rows.h"
#include "cpu/instruction_set.h"
#include "cpu/memory.h"
#include "cpu/operations.h"
#include "cpu/system.h"

namespace py = pybind11;

namespace sl::bindings {
namespace {

// Lets other Python threads run for as long as it lives.
class Call {
 public:
  explicit Call(int requested) : threads(checked(requested)) {}
  const int threads;

 private:
  static constexpr int kMostThreads = 256;  // OpenMP ends the process if it cannot make a team

  static int checked(int requested) {
    require(requested > 0, "threads", "be positive");
    return std::min(requested, kMostThreads);
  }
  py::gil_scoped_release unlocked_;
};

void validate(handle offsets, handle indices, int64_t features, int threads) {
  const Batch x = Arguments().structure(offsets, indices, features);
  cpu::validate(x.offsets, x.indices, features, Call(threads).threads);
}

void forward(handle offsets, handle indices, handle values, handle weight, handle bias, handle out,
             double alpha, double beta, int threads) {
  const Forward op = Arguments().forward(offsets, indices, values, weight, bias, out, alpha, beta);
  cpu::forward(op, Call(threads).threads);
}

void weight_gradient(handle offsets, handle indices, handle values, int64_t features,
                     handle upstream, handle out, double alpha, int threads) {
  const Arguments read;
  const auto op = read.weight_gradient(offsets, indices, values, features, upstream, alpha);
  const Matrix view = read.matrix(out, "out", op.upstream.type, features, op.upstream.width);
  cpu::weight_gradient(op, view, Call(threads).threads);
}

// Returns the tensors that allocate(count of distinct columns) gave, filled in.
py::tuple sparse_weight_gradient(handle offsets, handle indices, handle values, int64_t features,
                                 handle upstream, const py::function& allocate, double alpha,
                                 int threads) {
  const Arguments read;
  const auto op = read.weight_gradient(offsets, indices, values, features, upstream, alpha);
  py::tuple tensors;
  const auto allocate_views = [&](int64_t count) {
    const py::gil_scoped_acquire locked;
    tensors = allocate(count);
    return read.row_sparse(tensors[0], tensors[1], op.upstream.type, count, op.upstream.width);
  };
  cpu::sparse_weight_gradient(op, allocate_views, Call(threads).threads);
  return tensors;
}

void values_gradient(handle offsets, handle indices, handle upstream, handle weight, handle out,
                     double alpha, int threads) {
  const auto op = Arguments().values_gradient(offsets, indices, upstream, weight, out, alpha);
  cpu::values_gradient(op, Call(threads).threads);
}

void bias_gradient(handle upstream, handle out, double beta, int threads) {
  const Arguments read;
  const Matrix view = read.real_matrix(upstream, "upstream");
  const Array sums = read.array(out, "out", view.type, view.width);
  cpu::bias_gradient(view, sums, beta, Call(threads).threads);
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

bool is_ascending(handle columns, int64_t rows) {
  const Arguments read;
  const int64_t count = read.matrix(columns, "columns").width;
  return cpu::is_ascending(read.array(columns, "columns", Type::kInt64, count), rows);
}

void update(const py::tuple& trained, handle columns, handle rows, const py::tuple& rule,
            bool every_row, int threads) {
  const Update op = read_update(Arguments(), trained, columns, rows, rule, every_row);
  cpu::update(op, Call(threads).threads);
}

void catch_up(const py::tuple& trained, handle indices, handle stamps, handle drifts, int32_t steps,
              int32_t mark, int threads) {
  const CatchUp op = read_catch_up(Arguments(), trained, indices, stamps, drifts, steps, mark);
  cpu::catch_up(op, Call(threads).threads);
}

// In a small step, this is much quicker than a PyTorch operation.
float increment(handle counter) {
  const dlpack::Tensor tensor = dlpack::borrow(counter);
  require(tensor.device.kind == dlpack::kCpu && tensor.dimensions == 0 && tensor.data != nullptr &&
              tensor.type_code == dlpack::kFloat && tensor.type_bits == 32,
          "a step counter", "be a float32 scalar on the CPU");
  return ++*reinterpret_cast<float*>(static_cast<char*>(tensor.data) + tensor.byte_offset);
}

cpu::Block new_block(int64_t bytes, bool zeroed, int threads) {
  require(bytes >= 0, "bytes", "not be negative");
  const Call call(threads);
  cpu::Block block(bytes);
  if (zeroed) block.fill_with_zeros(call.threads);
  return block;
}

void advise_huge_pages(handle tensor) {
  const Matrix view = Arguments().matrix(tensor, "tensor");
  cpu::advise_huge_pages(view.data, view.bytes());
}

}  // namespace
}  // namespace sl::bindings

PYBIND11_MODULE(_cpu, module) {
  using namespace sl;
  dlpack::connect();
  py::register_exception<cpu::MalformedBatch>(module, "MalformedBatch", PyExc_ValueError);

  module.def("validate", bindings::validate);
  module.def("forward", bindings::forward);
  module.def("weight_gradient", bindings::weight_gradient);
  module.def("sparse_weight_gradient", bindings::sparse_weight_gradient);
  module.def("values_gradient", bindings::values_gradient);
  module.def("bias_gradient", bindings::bias_gradient);
  module.def("gather_rows", bindings::gather_rows);
  module.def("is_ascending", bindings::is_ascending);
  module.def("increment", bindings::increment);
  module.def("update", bindings::update);
  module.def("catch_up", bindings::catch_up);

  py::class_<History>(module, "History", py::buffer_protocol())
      .def(py::init<bool>())
      .def("record",
           [](History& history, const py::tuple& rule) {
             return history.record(bindings::read_rule(rule));
           })
      .def_property_readonly("steps", &History::steps)
      .def_buffer([](History& history) {
        return py::buffer_info(reinterpret_cast<double*>(history.drifts()),
                               History::kMostSteps * bindings::kDriftNumbers);
      });

  py::class_<cpu::Block>(module, "Block", py::buffer_protocol())
      .def(py::init(&bindings::new_block))
      .def_buffer([](cpu::Block& block) {
        return py::buffer_info(static_cast<uint8_t*>(block.data()), block.size());
      });

  module.def("instruction_sets", cpu::instruction_sets);
  module.def("instruction_set", cpu::instruction_set);
  module.def("use_instruction_set", cpu::use_instruction_set);
  module.def("advise_huge_pages", bindings::advise_huge_pages);
  module.def("release_threads", cpu::release_threads);
}
