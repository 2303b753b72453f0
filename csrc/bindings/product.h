// The CPU operations that allocate their own results. For a single request, reading the batch's
// attributes and allocating through PyTorch's dispatcher would be much of the call.
#pragma once

#include <pybind11/pybind11.h>

#include <array>

#include "bindings/cpu_call.h"
#include "bindings/operations.h"
#include "bindings/results.h"
#include "cpu/operations.h"

namespace sl::bindings {

// Set by use_checker(), and never freed. It takes offsets, indices and the number of features, and
// raises an error that says what is wrong with them.
inline handle check_structure;

// The attributes of a SparseBatch or a Csr.
class Parts {
 public:
  explicit Parts(handle x) : Parts(x, names()) {}

  template <class Body>
  void run(const CpuCall& call, int64_t features, const Body& body) const {
    try {
      call.run(body);
    } catch (const cpu::MalformedBatch&) {
      if (check_structure) check_structure(offsets, indices, features);
      throw;
    }
  }

  const pybind11::object offsets, indices, values;
  const pybind11::tuple shape;

 private:
  using Names = std::array<handle, 4>;

  static const Names& names() {
    static const Names all{interned("offsets"), interned("indices"), interned("values"),
                           interned("shape")};
    return all;
  }

  Parts(handle x, const Names& name)
      : offsets(getattr(x, name[0])),
        indices(getattr(x, name[1])),
        values(getattr(x, name[2])),
        shape(getattr(x, name[3])) {
    require(!shape.empty(), "a batch", "have a dimension");
  }
};

inline pybind11::object product(handle batch, handle weight, handle bias, double alpha,
                                double beta) {
  const CpuCall call;
  const Parts x(batch);
  require(dlpack::borrow(weight).dimensions == 2, "weight", "be a matrix");
  const Matrix view = call.read.real_input(weight, "weight");
  pybind11::object out =
      new_result(Form(view.type, {view.width}).add_in_front(x.shape, x.shape.size() - 1));
  Forward op = read_forward(call.read, x.offsets, x.indices, x.values, view, bias, out, view.type,
                            view.width);
  op.alpha = alpha;
  op.beta = beta;
  x.run(call, view.rows, [&](const auto& context) { cpu::forward(op, context); });
  return out;
}

inline pybind11::object transposed_product(handle batch, handle upstream, double alpha) {
  const CpuCall call;
  const Parts x(batch);
  const auto features = x.shape[x.shape.size() - 1].cast<int64_t>();
  const auto op =
      read_weight_gradient(call.read, x.offsets, x.indices, x.values, features, upstream, alpha);
  const Matrix& like = op.upstream;
  pybind11::object out = new_result({like.type, {features, like.width}}, kPooledGradients);
  const Matrix view = call.read.matrix(out, "out", like.type, features, like.width);
  x.run(call, features, [&](const auto& context) { cpu::weight_gradient(op, view, context); });
  return out;
}

inline pybind11::object bias_gradient(handle upstream, double beta) {
  const CpuCall call;
  const Matrix view = call.read.real_input(upstream, "upstream");
  pybind11::object out = new_result({view.type, {view.width}});
  const Array sums = call.read.array(out, "out", view.type, view.width);
  call.run([&](const auto& context) { cpu::bias_gradient(view, sums, beta, context); },
           view.bytes() + view.row_bytes());
  return out;
}

inline void bind_product(pybind11::module_& module) {
  module.def("use_checker", [](pybind11::function check) { check_structure = check.release(); });
  module.def("product", product);
  module.def("transposed_product", transposed_product);
  module.def("bias_gradient", bias_gradient);
}

}  // namespace sl::bindings
