// The arithmetic of the optimizers, on one element or on a vector of them.
#pragma once

#include "core/operations.h"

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

// What some steps without a gradient do to a row. See drift() and core/history.h.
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

// A weight and its moments, which have its shape and its Sum type. A moment not kept is null.
struct Trained {
  Matrix weight;
  void* first;
  void* second;
  void* largest;  // the running maximum of `second`, for AMSGrad
};

// The same place in each of those.
template <class Value>
struct Element {
  Value weight;
  Value first;
  Value second;
  Value largest;
};

// Applies `rule` to the gradient's rows or, as if the others were zeros, to every row.
struct Update {
  Trained trained;
  RowSparse gradient;
  Rule<double> rule;
  bool every_row;
};

// A row with stamp s < steps has missed the steps since, and takes drifts[s]. Each row visited is
// then stamped `mark`. Indices may repeat; those out of range are passed over.
struct CatchUp {
  Trained trained;
  Array indices;  // with null data, the numbers below its size
  int32_t* stamps;
  const Drift<double>* drifts;
  int32_t steps;
  int32_t mark;
};

template <class Value, class Real, class SquareRoot>
SL_INLINE void step(Element<Value>& x, Value gradient, const Rule<Real>& rule, const Trained& kept,
                    SquareRoot square_root) {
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

template <class Value, class Real, class SquareRoot>
SL_INLINE void drift(Element<Value>& x, const Drift<Real>& by, const Trained& kept,
                     SquareRoot square_root) {
  const Value weight = x.weight;
  if (kept.second != nullptr) {
    const Value root = square_root(x.second);
    const Value pull = by.pull[0] / (root + by.eps[0]) + by.pull[1] / (root + by.eps[1]);
    x.weight = by.weight_from_weight * weight - pull * x.first;
    x.first = by.first_from_first * x.first;
    x.second = by.second_from_second * x.second;
  } else {
    x.weight = by.weight_from_weight * weight + by.weight_from_first * x.first;
    x.first = by.first_from_weight * weight + by.first_from_first * x.first;
  }
}

}  // namespace sl
