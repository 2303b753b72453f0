// Its definition is _unit_rows in sparse_linear/_batch/norms.py.
#include "cpu/unit_rows.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <span>

#include "cpu/base/parallel.h"

namespace sl::cpu {
namespace {

// Four at a time, which hides the latency of `join`.
template <class T, class Term, class Join>
double reduced(std::span<const T> row, const Term& term, const Join& join) {
  double parts[4] = {};
  size_t k = 0;
  for (; k + 4 <= row.size(); k += 4) {
    for (size_t i = 0; i < 4; ++i) parts[i] = join(parts[i], term(std::abs(row[k + i])));
  }
  for (; k < row.size(); ++k) parts[0] = join(parts[0], term(std::abs(row[k])));
  return join(join(parts[0], parts[1]), join(parts[2], parts[3]));
}

template <class T>
void scale_row(std::span<const T> row, double p, T* out) {
  const auto itself = [](double x) { return x; };
  const auto greater = [](double a, double b) { return b > a || std::isnan(b) ? b : a; };
  // Dividing by the largest first keeps the powers from overflowing or vanishing.
  const bool is_safe = std::is_same_v<T, float> && (p == 1 || p == 2);
  const double largest = is_safe ? 1 : reduced(row, itself, greater);
  const double unit = largest == 0 ? 1 : largest;
  double norm = 1;
  if (is_safe) {
    const auto square = [](double x) { return x * x; };
    norm =
        p == 1 ? reduced(row, itself, std::plus{}) : std::sqrt(reduced(row, square, std::plus{}));
    if (std::isinf(norm)) norm = std::numeric_limits<double>::quiet_NaN();  // as below
  } else if (!std::isinf(p)) {
    const auto power = [&](double x) {
      x /= unit;
      return p == 2 ? x * x : std::pow(x, p);
    };
    norm = std::pow(reduced(row, power, std::plus{}), 1 / p);
  }
  const double factor = norm == 0 ? 1 : 1 / norm;
  for (size_t k = 0; k < row.size(); ++k)
    out[k] = static_cast<T>((unit == 1 ? row[k] : row[k] / unit) * factor);
}

}  // namespace

void unit_rows(const Batch& x, double p, const Array& out, const Context& context) {
  const CheckedBatch checked(x);
  const Rows& rows = checked.rows();
  const int threads = threads_for(x.nnz() / 2, context.threads);
  with_sum_type(out.type, [&]<class T>(T) {
    parallel_for(threads, threads, [&](int64_t part) {
      const Range own = rows_of_part(rows, part, threads);
      for (int64_t row = own.begin; row < own.end; ++row) {
        const int64_t first = rows.offsets[row];
        const T* values = x.values.as<T>();
        scale_row<T>({values + first, values + rows.offsets[row + 1]}, p, out.as<T>() + first);
      }
    });
  });
}

void equal_shares(const Batch& x, const Array& out) {
  const CheckedBatch checked(x);
  const int32_t* offsets = checked.rows().offsets;
  with_sum_type(out.type, [&]<class T>(T) {
    for (int64_t row = 0; row < x.rows(); ++row) {
      const int32_t length = offsets[row + 1] - offsets[row];
      std::fill_n(out.as<T>() + offsets[row], length, 1 / static_cast<T>(std::max(length, 1)));
    }
  });
}

}  // namespace sl::cpu
