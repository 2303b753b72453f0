// The steps that a row has missed, on one element or on a vector of them.
#pragma once

#include "core/optim/moments.h"

namespace sl {

// What some steps without a gradient do to a row. See drift() and cpu/history.h.
template <class Real>
struct Drift {
  Real weight_from_weight = 1;
  Real weight_from_first = 0;
  Real first_from_weight = 0;
  Real first_from_first = 1;
  Real second_from_second = 1;
  Real pull[2] = {0, 0};
  Real eps[2] = {1, 1};

  template <class To>
  SL_INLINE Drift<To> as() const {
    return {To(weight_from_weight),  To(weight_from_first),  To(first_from_weight),
            To(first_from_first),    To(second_from_second), {To(pull[0]), To(pull[1])},
            {To(eps[0]), To(eps[1])}};
  }
};

inline constexpr KeptMoments kSgdDrifts{.first = Kept::kMaybe};
inline constexpr KeptMoments kAdamDrifts{.first = Kept::kAlways, .second = Kept::kAlways};

template <class Value, class Real, class SquareRoot>
SL_INLINE void drift(Element<Value>& x, const Drift<Real>& by, bool is_adam,
                     SquareRoot square_root) {
  const Value weight = x.weight;
  if (is_adam) {
    const Value root = square_root(x.second);
    const Value pull = by.pull[0] / (root + by.eps[0]) + by.pull[1] / (root + by.eps[1]);
    x.weight = by.weight_from_weight * weight - pull * x.first;
    x.first = by.first_from_first * x.first;
    x.second = by.second_from_second * x.second;
  } else {
    x.weight = by.weight_from_weight * weight + by.weight_from_first * x.first;
    x.first = by.first_from_first * x.first;
    // Without decay, an infinite weight must not reach the momentum as 0 * inf.
    if (by.first_from_weight != 0) x.first += by.first_from_weight * weight;
  }
}

}  // namespace sl
