// Reading and writing the same place in a weight and in its moments.
#pragma once

#include "core/optim/moments.h"
#include "cuda/pack.cuh"

namespace sl::cuda {

struct SquareRoot {
  SL_INLINE float operator()(float x) const { return sqrtf(x); }
  SL_INLINE double operator()(double x) const { return sqrt(x); }
};

// Calls change(element, i) on each element of the pack at a position.
template <class T, int kPack, class Change>
__device__ __forceinline__ void change_pack(const WeightAndMoments& tensors, int64_t at,
                                            Change change) {
  using Moments = Pack<Sum<T>, kPack>;
  const auto place = [&](void* moment) -> Moments& {
    return pack_at<kPack>(static_cast<Sum<T>*>(moment) + at);
  };
  auto& weights_place = pack_at<kPack>(tensors.weight.row<T>(0) + at);
  Pack<T, kPack> weights = weights_place;
  Moments first{};
  Moments second{};
  Moments largest{};
  if (tensors.first != nullptr) first = place(tensors.first);
  if (tensors.second != nullptr) second = place(tensors.second);
  if (tensors.largest != nullptr) largest = place(tensors.largest);
  SL_UNROLL
  for (int i = 0; i < kPack; ++i) {
    Element<Sum<T>> x{widen(weights.v[i]), first.v[i], second.v[i], largest.v[i]};
    change(x, i);
    weights.v[i] = narrow<T>(x.weight);
    first.v[i] = x.first;
    second.v[i] = x.second;
    largest.v[i] = x.largest;
  }
  weights_place = weights;
  if (tensors.first != nullptr) place(tensors.first) = first;
  if (tensors.second != nullptr) place(tensors.second) = second;
  if (tensors.largest != nullptr) place(tensors.largest) = largest;
}

inline int pack_for(const WeightAndMoments& tensors, const void* gradient) {
  // A pack of moments may be twice the bytes of a pack of weights.
  const auto moments =
      plan_packing(Type::kFloat32, 4, {tensors.first, tensors.second, tensors.largest});
  const Matrix& weight = tensors.weight;
  return moments.pack < 4 ? 1
                          : plan_packing(weight.type, weight.width, {weight.data, gradient}).pack;
}

}  // namespace sl::cuda
