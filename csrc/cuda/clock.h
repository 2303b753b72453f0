// A step's number and learning rate on the device, where a replayed graph can read them afresh.
#pragma once

#include <cmath>

#include "core/views.h"

namespace sl::cuda {

// The numbers of a rule that change from step to step.
template <class Real>
struct Pace {
  Real rate;
  Real shrink;
  Real eps;
  uint32_t step;
};

// The twin of Schedule in sparse_linear/optim/_updaters.py.
struct Schedule {
  double lr_decay;
  double first_keep;
  double second_keep;
  double weight_decay;
  double eps;
  bool corrects_eps;

  SL_INLINE Pace<double> at(double lr, double step) const {
    const double correction = sqrt(1 - pow(second_keep, step));
    return {lr * correction / (1 - pow(first_keep, step)) / (1 + (step - 1) * lr_decay),
            1 - lr * weight_decay, corrects_eps ? eps * correction : eps,
            static_cast<uint32_t>(step)};
  }
};

struct Clock {
  Array lr;      // one float32 or float64
  float* steps;  // taken so far; null if the rule does not count them
  Schedule schedule;
};

}  // namespace sl::cuda
