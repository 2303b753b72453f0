// Checked views of an optimizer's arguments. Tuples are those of sparse_linear/_backends/arguments.py.
#pragma once

#include "bindings/arguments.h"
#include "core/update.h"

namespace sl::bindings {

inline constexpr int64_t kDriftNumbers = sizeof(Drift<double>) / sizeof(double);

inline Rule<double> read_rule(const pybind11::tuple& rule) {
  const auto at = [&](size_t i) { return rule[i].cast<double>(); };
  return {at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7), at(8), rule[9].cast<bool>()};
}

inline Trained read_trained(const Arguments& read, const pybind11::tuple& trained) {
  const Matrix weight = read.real_matrix(trained[0], "weight");
  const auto moment = [&](size_t i) -> void* {
    if (trained[i].is_none()) return nullptr;
    return read.matrix(trained[i], "a moment", sum_type(weight.type), weight.rows, weight.width)
        .data;
  };
  return {weight, moment(1), moment(2), moment(3)};
}

inline Update read_update(const Arguments& read, const pybind11::tuple& trained, handle columns,
                          handle rows, const pybind11::tuple& rule, bool every_row) {
  const Trained views = read_trained(read, trained);
  const int64_t count = read.matrix(columns, "columns").width;
  const Matrix& weight = views.weight;
  return {views, read.row_sparse(columns, rows, weight.type, count, weight.width), read_rule(rule),
          every_row};
}

inline CatchUp read_catch_up(const Arguments& read, const pybind11::tuple& trained, handle indices,
                             handle stamps, handle drifts, int32_t steps, int32_t mark) {
  const Trained views = read_trained(read, trained);
  const int64_t rows = views.weight.rows;
  const int64_t known = read.matrix(drifts, "drifts").rows;
  require(views.weight.type == sum_type(views.weight.type), "weight", "be float32 or float64");
  require(steps >= 0 && steps <= known && mark >= steps, "steps", "each have a drift");
  return {
      views,
      indices.is_none() ? Array{nullptr, Type::kInt64, rows} : read.index_array(indices, "indices"),
      read.array(stamps, "stamps", Type::kInt32, rows).as<int32_t>(),
      read.matrix(drifts, "drifts", Type::kFloat64, known, kDriftNumbers).row<Drift<double>>(0),
      steps,
      mark};
}

}  // namespace sl::bindings
