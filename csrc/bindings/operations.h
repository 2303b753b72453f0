// The operations that every device has, each bound once: check the arguments, then call down.
//
// `Call` is CpuCall or CudaCall. A CudaCall is made from one more argument, the `Place`. The type
// of the context that a call gives chooses between the functions of cpu/ and cuda/.
#pragma once

#include <pybind11/pybind11.h>

#include <utility>

#include "bindings/arguments.h"
#include "core/optim/rounding.h"
#include "core/quantized.h"
#include "source_digest.h"

namespace sl::bindings {

using pybind11::tuple;

inline constexpr int64_t kDriftNumbers = sizeof(Drift<double>) / sizeof(double);

// A named tuple, whose class has the rule's name.
inline Rule read_rule(const tuple& numbers) {
  Rule rule = Rule::named(Py_TYPE(numbers.ptr())->tp_name);
  require(rule.kind >= 0 && std::cmp_greater_equal(numbers.size(), rule.size()), "rule",
          "be one that the kernels know");
  for (int i = 0; i < rule.size(); ++i) rule.numbers[i] = numbers[i].cast<double>();
  return rule;
}

// As in sparse_linear/_core/arguments.py.
inline WeightAndMoments read_weight_and_moments(const Arguments& read, const tuple& tensors,
                                                bool is_rowwise = false) {
  const Matrix weight = read.real_matrix(tensors[0], "weight");
  const auto moment = [&](size_t i) -> void* {
    if (tensors[i].is_none()) return nullptr;
    const Matrix view = read.matrix(tensors[i], "a moment");
    const bool fits = is_rowwise ? view.rows * view.width == weight.rows
                                 : view.rows == weight.rows && view.width == weight.width;
    require(fits && view.type == sum_type(weight.type), "a moment", "fit the weight");
    return view.data;
  };
  return {weight, moment(1), moment(2), moment(3)};
}

// `gradient` is a RowSparse, a DenseGradient, which has no row ids, or Factors.
inline Update read_update(const Arguments& read, const tuple& tensors, const tuple& gradient,
                          const Rule& rule, bool every_row) {
  const WeightAndMoments views = read_weight_and_moments(read, tensors, rule.is_rowwise());
  const Matrix& weight = views.weight;
  if (gradient.size() > 2) {
    Update op{views, {{nullptr, Type::kInt64, 0}, weight}, rule, every_row};
    op.gradient.values.data = nullptr;
    op.x = read.batch(gradient[0], gradient[1], gradient[2], weight.rows, weight.type);
    op.upstream = read.matrix(gradient[3], "upstream", weight.type, op.x.rows(), weight.width);
    return op;
  }
  const pybind11::object row_ids = gradient[0];
  const pybind11::object values = gradient[1];
  const int64_t count = row_ids.is_none() ? weight.rows : read.matrix(row_ids, "row_ids").width;
  const Array ids = row_ids.is_none() ? Array{nullptr, Type::kInt64, count}
                                      : read.array(row_ids, "row_ids", Type::kInt64, count);
  const Matrix rows = read.input(values, "values", weight.type, count, weight.width);
  return {views, {ids, rows}, rule, every_row};
}

// The number of steps taken. It is on the CPU, wherever the weight is.
inline float* read_counter(handle counter) {
  if (counter.is_none()) return nullptr;
  const dlpack::Tensor tensor = dlpack::borrow(counter);
  require(Arguments().is_on_device(tensor.device) && tensor.dimensions == 0 &&
              tensor.data != nullptr && tensor.type_code == dlpack::kFloat &&
              tensor.type_bits == 32,
          "a step counter", "be a float32 scalar on the CPU");
  return reinterpret_cast<float*>(static_cast<char*>(tensor.data) + tensor.byte_offset);
}

inline bool is_a_count(float taken) { return taken >= 0 && taken < 0x1p31F; }

inline void require_moments_of_rule(const Update& op) {
  require(op.tensors.weight.bytes() == 0 || op.rule.keeps().allows(op.tensors), "the moments",
          "be those of the rule");
}

inline Update read_step(const Arguments& read, const tuple& tensors, const tuple& gradient,
                        const tuple& rule, bool every_row, const float* taken, bool is_deferred,
                        handle stamps) {
  Update op = read_update(read, tensors, gradient, read_rule(rule), every_row);
  require_moments_of_rule(op);
  if (taken != nullptr && is_a_count(*taken)) op.step = static_cast<uint32_t>(*taken) + 1;
  if (is_deferred)
    op.stamps = read.array(stamps, "stamps", Type::kInt32, op.tensors.weight.rows).as<int32_t>();
  return op;
}

inline WeightGradient read_weight_gradient(const Arguments& read, handle offsets, handle indices,
                                           handle values, int64_t features, handle upstream,
                                           double alpha) {
  const Matrix view = read.real_input(upstream, "upstream");
  const Batch x = read.batch(offsets, indices, values, features, view.type);
  require(view.rows == x.rows(), "upstream", "have a row for each row of the batch");
  return {x, view, alpha};
}

inline Forward read_forward(const Arguments& read, handle offsets, handle indices, handle values,
                            const Matrix& weight, handle bias, handle out, Type type,
                            int64_t width) {
  Forward op{};
  op.weight = weight;
  op.x = read.batch(offsets, indices, values, weight.rows, type);
  op.out = read.matrix(out, "out", type, op.x.rows(), width);
  if (!bias.is_none()) {
    const Matrix view = read.input(bias, "bias");
    op.bias = require_form(view, "bias", type, view.rows == 1 ? 1 : op.x.rows(), width);
  }
  return op;
}

template <class Call, class... Place>
void call_forward(handle offsets, handle indices, handle values, handle weight, handle bias,
                  handle out, double alpha, double beta, Place... place) {
  Call call{place...};
  const Matrix view = call.read.real_input(weight, "weight");
  Forward op =
      read_forward(call.read, offsets, indices, values, view, bias, out, view.type, view.width);
  op.alpha = alpha;
  op.beta = beta;
  call.run([&](const auto& context) { forward(op, context); });
}

template <class Call, class... Place>
void call_quantized_forward(handle offsets, handle indices, handle values, handle packed,
                            handle bias, handle out, Place... place) {
  Call call{place...};
  const Matrix view = call.read.input(packed, "packed");
  const int64_t width = call.read.matrix(out, "out").width;
  require(view.type == Type::kInt8 && view.width == quantized_row_bytes(width), "packed",
          "be int8, with the codes and the scale of a row side by side");
  Forward op =
      read_forward(call.read, offsets, indices, values, view, bias, out, Type::kFloat32, width);
  op.alpha = op.beta = 1;
  call.run([&](const auto& context) { forward(op, context); });
}

template <class Call, class... Place>
void call_weight_gradient(handle offsets, handle indices, handle values, int64_t features,
                          handle upstream, handle out, double alpha, Place... place) {
  Call call{place...};
  const auto op =
      read_weight_gradient(call.read, offsets, indices, values, features, upstream, alpha);
  const Matrix view = call.read.matrix(out, "out", op.upstream.type, features, op.upstream.width);
  call.run([&](const auto& context) { weight_gradient(op, view, context); });
}

// Returns the tensors that allocate(count of distinct columns) gave, filled in.
template <class Call, class... Place>
tuple call_sparse_weight_gradient(handle offsets, handle indices, handle values, int64_t features,
                                  handle upstream, const pybind11::function& allocate, double alpha,
                                  Place... place) {
  Call call{place...};
  const auto op =
      read_weight_gradient(call.read, offsets, indices, values, features, upstream, alpha);
  tuple tensors;
  const auto allocate_views = [&](int64_t count) {
    const pybind11::gil_scoped_acquire locked;
    tensors = allocate(count);
    return call.read.row_sparse(tensors[0], tensors[1], op.upstream.type, count, op.upstream.width);
  };
  call.run([&](const auto& context) { sparse_weight_gradient(op, allocate_views, context); });
  return tensors;
}

template <class Call, class... Place>
void call_values_gradient(handle offsets, handle indices, handle upstream, handle weight,
                          handle bias, handle out, double alpha, Place... place) {
  Call call{place...};
  ValuesGradient op{};
  op.weight = call.read.real_input(weight, "weight");
  const Type type = op.weight.type;
  op.x = call.read.structure(offsets, indices, op.weight.rows);
  op.upstream = call.read.input(upstream, "upstream", type, op.x.rows(), op.weight.width);
  if (!bias.is_none())
    op.bias = {call.read.input(bias, "bias", type, 1, op.weight.rows).data, type, op.weight.rows};
  op.out = call.read.array(out, "out", type, op.x.nnz());
  op.alpha = alpha;
  call.run([&](const auto& context) { values_gradient(op, context); });
}

// Records, takes and counts a step in one call, which Ctrl-C cannot divide. Returns false, having
// changed nothing, if the history refuses the step.
template <class Call, class... Place>
bool call_update(const tuple& tensors, const tuple& gradient, const tuple& rule, bool every_row,
                 handle counter, handle history, handle stamps, Place... place) {
  Call call{place...};
  float* const taken = read_counter(counter);
  Update op =
      read_step(call.read, tensors, gradient, rule, every_row, taken, !history.is_none(), stamps);
  const auto take_step = [&] { call.run([&](const auto& context) { update(op, context); }); };
  if (history.is_none()) {
    take_step();
  } else {
    const auto take_numbered_step = [&](int32_t number) {
      op.mark = number;
      take_step();
    };
    if (!Call::record(history, rule, op.rule, take_numbered_step)) return false;
  }
  if (taken != nullptr) *taken = count_after_step(*taken, size_of(op.tensors.weight.type) == 2);
  return true;
}

template <class Call, class... Place>
void call_catch_up(const tuple& tensors, handle indices, handle stamps, handle drifts,
                   int32_t steps, bool are_distinct, Place... place) {
  Call call{place...};
  const Arguments& read = call.read;
  const WeightAndMoments views = read_weight_and_moments(read, tensors);
  const int64_t rows = views.weight.rows;
  const int64_t known = read.matrix(drifts, "drifts").rows;
  require(views.weight.type == sum_type(views.weight.type), "weight", "be float32 or float64");
  require(views.weight.bytes() == 0 || kSgdDrifts.allows(views) || kAdamDrifts.allows(views),
          "the moments", "be those of SGD or Adam");
  require(steps >= 0 && steps <= known, "steps", "each have a drift");
  const CatchUp op{
      views,
      indices.is_none() ? Array{nullptr, Type::kInt64, rows} : read.index_array(indices, "indices"),
      read.array(stamps, "stamps", Type::kInt32, rows).as<int32_t>(),
      read.matrix(drifts, "drifts", Type::kFloat64, known, kDriftNumbers).row<Drift<double>>(0),
      steps,
      are_distinct};
  call.run([&](const auto& context) { catch_up(op, context); });
}

template <class Call, class... Place>
void bind_operations(pybind11::module_& module) {
  dlpack::connect();
  module.attr("source_digest") = SL_SOURCE_DIGEST;
  module.def("forward", call_forward<Call, Place...>);
  module.def("quantized_forward", call_quantized_forward<Call, Place...>);
  module.def("weight_gradient", call_weight_gradient<Call, Place...>);
  module.def("sparse_weight_gradient", call_sparse_weight_gradient<Call, Place...>);
  module.def("values_gradient", call_values_gradient<Call, Place...>);
  module.def("update", call_update<Call, Place...>);
  module.def("catch_up", call_catch_up<Call, Place...>);
}

}  // namespace sl::bindings
