// One step of an optimizer, on one element or on a vector of them.
#pragma once

#include "core/optim/moments.h"

namespace sl {

// One step of SGD, Adagrad or Adam, which differ only in these numbers and in the moments kept.
template <class Real>
struct Rule {
  Real rate;
  Real sign;    // -1 to maximize
  Real decay;   // this much of the weight joins the gradient
  Real shrink;  // the weight is multiplied by this
  Real first_keep;
  Real first_gain;
  Real second_keep;
  Real second_gain;
  Real eps;
  bool nesterov;

  template <class To>
  SL_INLINE Rule<To> as() const {
    return {To(rate),       To(sign),        To(decay),       To(shrink), To(first_keep),
            To(first_gain), To(second_keep), To(second_gain), To(eps),    nesterov};
  }
};

template <class Value, class Real, class SquareRoot>
SL_INLINE void step(Element<Value>& x, Value gradient, const Rule<Real>& rule,
                    const WeightAndMoments& kept, SquareRoot square_root) {
  gradient = rule.sign * gradient;
  if (rule.decay != 0) gradient += rule.decay * x.weight;
  Value direction = gradient;
  if (kept.first != nullptr) {
    x.first = rule.first_keep * x.first + rule.first_gain * gradient;
    direction = rule.nesterov ? gradient + rule.first_keep * x.first : x.first;
  }
  if (kept.second != nullptr) {
    x.second = rule.second_keep * x.second + rule.second_gain * gradient * gradient;
    Value scale = x.second;
    if (kept.largest != nullptr) scale = x.largest = x.largest > x.second ? x.largest : x.second;
    direction /= square_root(scale) + rule.eps;
  }
  x.weight = rule.shrink * x.weight - rule.rate * direction;
}

}  // namespace sl
