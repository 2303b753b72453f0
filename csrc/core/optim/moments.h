#pragma once

#include "core/views.h"

namespace sl {

// A weight and its moments, which have its shape and its Sum type. A moment not kept is null.
struct WeightAndMoments {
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

template <template <class> class Kind>
inline constexpr bool kIsRowwise = false;

// The gradient that a rule descends.
template <class Value, class Real>
SL_INLINE Value slope(Value gradient, Real sign, Value weight, Real decay) {
  return decay != 0 ? sign * gradient + decay * weight : sign * gradient;
}

}  // namespace sl
