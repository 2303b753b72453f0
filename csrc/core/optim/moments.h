#pragma once

#include "core/arithmetic.h"
#include "core/views.h"

namespace sl {

// A weight and its moments, which have its shape and its Sum type. A moment not kept is null.
struct WeightAndMoments {
  Matrix weight;
  void* first;
  void* second;
  void* largest;  // the running maximum of `second`, for AMSGrad
};

enum class Kept : uint8_t { kNever, kMaybe, kAlways };

// Which moments a rule has. A loop that knows this when it is compiled spends nothing on the
// others.
struct KeptMoments {
  Kept first = Kept::kNever;
  Kept second = Kept::kNever;
  Kept largest = Kept::kNever;

  bool allows(const WeightAndMoments& tensors) const {
    const auto fits = [](Kept kept, const void* moment) {
      return kept != (moment == nullptr ? Kept::kAlways : Kept::kNever);
    };
    return fits(first, tensors.first) && fits(second, tensors.second) &&
           fits(largest, tensors.largest);
  }
};

// The same place in a weight and in each moment.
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
