#pragma once

#include "core/optim/moments.h"

namespace sl {

// FTRL-Proximal, as a step from the weight: see sparse_linear/optim/_ftrl.py. The paper's n is
// `second`, and `first` is the part of its z that lies within l1 of zero.
template <class Real>
struct Ftrl {
  static constexpr const char* kName = "FtrlRule";
  static constexpr KeptMoments kKeeps{Kept::kAlways, Kept::kAlways};

  Real rate;
  Real beta;
  Real l1;
  Real l2;
  Real negligible;  // a weight of at most this size counts as zero

  template <class Value, class SquareRoot>
  SL_INLINE void step(Element<Value>& x, Value gradient, SquareRoot root) const {
    const Value zero{};
    const Value limit = zero + l1;
    const auto clamped = [&](Value z) {
      return greatest(zero - limit, if_greater(z, limit, limit, z));
    };
    const Value size = greatest(zero - x.weight, x.weight);
    const Value weight =
        if_equal(greatest(zero + negligible, size), zero + negligible, zero, x.weight);
    const Value pull =
        if_greater(weight, zero, zero - limit, if_greater(zero, weight, limit, clamped(x.first)));

    const Value square = gradient * gradient;
    x.second += square;
    const Value pace = rate / (beta + root(x.second) + rate * l2);
    const Value if_positive = weight - pace * (pull + limit + gradient);
    const Value if_negative = weight - pace * (pull - limit + gradient);
    const Value moved = greatest(if_positive, if_greater(if_negative, zero, zero, if_negative));
    const Value z = pull + gradient - if_equal(weight, zero, zero, weight / pace);
    x.first = if_equal(square, zero, x.first, clamped(z));
    x.weight = if_equal(square, zero, weight, moved);
  }
};

}  // namespace sl
