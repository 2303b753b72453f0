#pragma once

#include "core/optim/moments.h"

namespace sl {

// Python folds the bias corrections into `rate` and `eps`.
template <class Real>
struct Adam {
  static constexpr const char* kName = "AdamRule";
  static constexpr KeptMoments kKeeps{Kept::kAlways, Kept::kAlways, Kept::kMaybe};

  Real rate;
  Real sign;
  Real decay;   // this much of the weight joins the gradient
  Real shrink;  // the weight is multiplied by this
  Real first_keep;
  Real first_gain;
  Real second_keep;
  Real second_gain;
  Real eps;

  template <class Value, class SquareRoot>
  SL_INLINE void step(Element<Value>& x, Value gradient, SquareRoot root) const {
    gradient = slope(gradient, sign, x.weight, decay);
    x.first = first_keep * x.first + first_gain * gradient;
    x.second = second_keep * x.second + second_gain * gradient * gradient;
    x.largest = greatest(x.largest, x.second);  // just `second`, if it is not kept
    x.weight = shrink * x.weight - rate * (x.first / (root(x.largest) + eps));
  }
};

}  // namespace sl
