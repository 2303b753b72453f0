#pragma once

#include "core/optim/moments.h"

namespace sl {

// FTRL-Proximal. The paper's z is `first`, and its n is `second`.
template <class Real>
struct Ftrl {
  static constexpr const char* kName = "FtrlRule";
  static constexpr KeptMoments kKeeps{Kept::kAlways, Kept::kAlways};

  Real rate;
  Real beta;
  Real l1;
  Real l2;

  template <class Value, class SquareRoot>
  SL_INLINE void step(Element<Value>& x, Value gradient, SquareRoot root) const {
    const Value zero{};
    const Value square = gradient * gradient;
    const Value root_before = root(x.second);
    x.second += square;
    const Value root_after = root(x.second);
    // The difference of the roots, in a form that does not cancel.
    const Value growth = if_greater(root_after, zero, square / (root_after + root_before), zero);
    x.first += gradient - growth * (1 / rate) * x.weight;
    const Value capped = if_greater(x.first, zero + l1, zero + l1, x.first);
    const Value within = greatest(zero - l1, capped);
    const Value excess = within - x.first;
    const Value stiffness = (beta + root_after) * (1 / rate) + l2;
    x.weight = if_equal(excess, zero, zero, if_equal(stiffness, zero, zero, excess / stiffness));
  }
};

}  // namespace sl
