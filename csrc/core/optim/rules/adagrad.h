#pragma once

#include "core/optim/moments.h"
#include "core/optim/rules/sgd.h"

namespace sl {

template <class Real>
struct Adagrad {
  static constexpr const char* kName = "AdagradRule";
  static constexpr KeptMoments kKeeps{.second = Kept::kAlways};

  Real rate;
  Real sign;
  Real decay;
  Real eps;

  template <class Value, class SquareRoot>
  SL_INLINE void step(Element<Value>& x, Value gradient, SquareRoot root) const {
    gradient = slope(gradient, sign, x.weight, decay);
    x.second += gradient * gradient;
    x.weight -= rate * (gradient / (root(x.second) + eps));
  }
};

template <class Real>
struct RowwiseAdagrad {
  static constexpr const char* kName = "RowwiseAdagradRule";
  static constexpr KeptMoments kKeeps{.second = Kept::kAlways};

  Real rate;
  Real sign;
  Real decay;
  Real eps;

  template <class SquareRoot>
  SL_INLINE Sgd<Real> for_row(Real& sum, Real mean_square_slope, SquareRoot root) const {
    sum += mean_square_slope;
    return {rate / (root(sum) + eps), sign, decay, 0, 1, 0};
  }
};

template <>
inline constexpr bool kIsRowwise<RowwiseAdagrad> = true;

}  // namespace sl
