#pragma once

#include "core/optim/moments.h"

namespace sl {

template <class Real>
struct Sgd {
  static constexpr const char* kName = "SgdRule";
  static constexpr KeptMoments kKeeps{.first = Kept::kMaybe};

  Real rate;
  Real sign;   // -1 to maximize
  Real decay;  // this much of the weight joins the gradient
  Real momentum;
  Real gain;
  Real nesterov;  // 0 or 1

  template <class Value, class SquareRoot>
  SL_INLINE void step(Element<Value>& x, Value gradient, SquareRoot /*root*/) const {
    gradient = slope(gradient, sign, x.weight, decay);
    x.first = momentum * x.first + gain * gradient;
    x.weight -= rate * (nesterov != 0 ? gradient + momentum * x.first : x.first);
  }
};

}  // namespace sl
