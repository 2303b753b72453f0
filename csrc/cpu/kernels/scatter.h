// The dense weight gradient of a narrow layer: out[column] += value * upstream[row], in stored
// order. A thread reads every entry and adds those whose column it owns, so no two write to one
// place.
#pragma once

#include <algorithm>

#include "cpu/kernels/table.h"
#include "cpu/kernels/vector.h"

namespace sl::cpu::SL_ISA {

template <class T, class Index, class Shape>
class Scatter {
 public:
  Scatter(const ScatterPlan& plan, Range columns, Shape tile)
      : x_(plan.x), upstream_(plan.upstream), out_(plan.out), columns_(columns), tile_(tile) {}

  SL_INLINE bool run() const {
    constexpr int kGroup = 8;
    Row spares[kGroup] = {};
    for (int64_t row = 0; row < x_.count; ++row) {
      Row source;
      SL_UNROLL
      for (int i = 0; i < Shape::kSize; ++i) source.v[i] = tile_.read(upstream_.row<T>(row), i);
      int64_t k = x_.offsets[row];
      const int64_t end = x_.offsets[row + 1];
      for (; k + kGroup <= end; k += kGroup) {
        if (!add<kGroup>(k, source, spares)) return false;
      }
      for (; k < end; ++k) {
        if (!add<1>(k, source, spares + (k & (kGroup - 1)))) return false;
      }
    }
    return true;
  }

 private:
  using Row = typename Shape::Sums;

  // A load may have to wait until the stores before it have their addresses.
  // So a group's addresses are all found before its first store.
  template <int kCount>
  SL_INLINE bool add(int64_t first, const Row& source, Row* spares) const {
    T* targets[kCount];
    SL_UNROLL
    for (int j = 0; j < kCount; ++j) {
      const int64_t column = read_once(x_.indices.as<Index>()[first + j]);
      if (!in_range(column, x_.features)) [[unlikely]]
        return false;
      targets[j] =
          select(columns_.contains(column), out_.row<T>(column), reinterpret_cast<T*>(spares + j));
    }
    SL_UNROLL
    for (int j = 0; j < kCount; ++j) {
      const auto value = Shape::spread(x_.values.as<T>()[first + j]);
      SL_UNROLL
      for (int i = 0; i < Shape::kSize; ++i) {
        tile_.write(targets[j], i, multiply_add(value, source.v[i], tile_.read(targets[j], i)));
      }
    }
    return true;
  }

  // Ownership is too random to branch on, so the entries of other threads go to spare rows.
  SL_INLINE static T* select(bool is_owned, T* owned, T* spare) {
    const uintptr_t difference = bit_cast<uintptr_t>(owned) ^ bit_cast<uintptr_t>(spare);
    return bit_cast<T*>(bit_cast<uintptr_t>(spare) ^ (difference & -uintptr_t{is_owned}));
  }

  Rows x_;
  Matrix upstream_;
  Matrix out_;
  Range columns_;
  Shape tile_;
};

template <class T>
bool scatter_typed(const ScatterPlan& plan, Range columns) {
  constexpr int kMostVectors = kScatterRowBytes / sizeof(Vector<T>);
  return with_index_type(plan.x.indices.type, [&]<class Index>(Index) {
    return with_tile<T, kMostVectors>(plan.upstream.width, [&]<class Shape>(Shape tile) {
      return Scatter<T, Index, Shape>(plan, columns, tile).run();
    });
  });
}

inline bool scatter(const ScatterPlan& plan, Range columns) {
  return plan.out.type == Type::kFloat32 ? scatter_typed<float>(plan, columns)
                                         : scatter_typed<double>(plan, columns);
}

}  // namespace sl::cpu::SL_ISA
