// Loops that carry a rule of core/optim/rule.h over rows of a weight and its moments.
#include <algorithm>
#include <bit>

#include "cpu/base/range.h"
#include "cpu/kernels/elements.h"
#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/gradient_rows.h"
#include "cpu/kernels/update_rowwise.h"

namespace sl::cpu::SL_ISA {
namespace {

template <class Kind>
concept HasSlope = requires(Kind rule) { rule.decay; };

// A rule without `maximize`, coupled decay or AMSGrad. A loop that is compiled knowing so is
// shorter.
template <class Kind>
struct Usual {
  static constexpr KeptMoments kKeeps{Kind::kKeeps.first, Kind::kKeeps.second};

  Kind rule;

  bool is_same_on(const WeightAndMoments& tensors) const {
    return rule.sign == 1 && rule.decay == 0 && tensors.largest == nullptr;
  }

  template <class Value>
  SL_INLINE void step(Element<Value>& x, Value gradient, SquareRoot root) const {
    Kind known = rule;
    known.sign = 1;
    known.decay = 0;
    known.step(x, gradient, root);
  }
};

// Updates adjacent elements, so that vectors run across the ends of rows.
template <class T, class Kind>
SL_FLATTEN void update_stretch(const WeightAndMoments tensors, const Kind rule, uint32_t step,
                               int64_t first, int64_t count, const T* gradient,
                               bool is_whole_part) {
  const Elements<T, Kind::kKeeps> elements(tensors, step);
  elements.change(first, count,
                  is_whole_part ? elements.later_of_weight(first) : elements.later(first),
                  [&](auto& x, auto read) { rule.step(x, read(gradient), SquareRoot{}); });
}

// A sum that underflows gets the same sign, whether it began blank or as zero.
template <class Kind, class Value>
SL_INLINE void step_touched(const Kind& rule, Element<Value>& x, Value sum) {
  rule.step(x, unblanked(sum), SquareRoot{});
}

template <class T>
concept HasFastMasks = requires(const T* p) { without_blanks(first_lanes<T>(1), load(p)); };

// A bit for each of up to 64 sums that is not blank.
template <class T>
SL_INLINE uint64_t bits_not_blank(const T* sums, int64_t count) {
  uint8_t bytes[64] = {};
  for (int64_t i = 0; i < count; ++i) bytes[i] = is_blank(sums[i]) ? 0 : UINT8_MAX;
  return top_bits(bytes);
}

// For rows so narrow, and so often touched, that it is faster to step them all in whole vectors.
// Only the touched are written, since another process may be stepping the others.
template <class T, class Kind>
SL_FLATTEN void update_unless_blank(const WeightAndMoments tensors, const Kind rule, int64_t first,
                                    int64_t count, const T* sums) {
  const Elements<T, Kind::kKeeps> elements(tensors);
  if constexpr (HasFastMasks<T>) {
    elements.change_unless_blank(first, count, sums,
                                 [&](auto& x, auto sum) { step_touched(rule, x, sum); });
  } else {
    constexpr int64_t kChunk = 512;
    T room[4][kChunk];
    WeightAndMoments copies = tensors;
    copies.weight.data = room[0];
    copies.first = copies.first != nullptr ? room[1] : nullptr;
    copies.second = copies.second != nullptr ? room[2] : nullptr;
    copies.largest = copies.largest != nullptr ? room[3] : nullptr;
    const Elements<T, Kind::kKeeps> stepped(copies);
    for (; count > 0; count -= kChunk, first += kChunk, sums += kChunk) {
      const int64_t some = std::min(kChunk, count);
      elements.change_into(stepped, first, some,
                           [&](auto& x, auto read) { step_touched(rule, x, read(sums)); });
      for (int64_t i = 0; i < some; i += 64) {
        uint64_t bits =
            i + 64 <= some ? bits_not_blank(sums + i, 64) : bits_not_blank(sums + i, some - i);
        for (; bits != 0; bits &= bits - 1) {
          const int64_t at = i + std::countr_zero(bits);
          stepped.copy_to(elements, at, first + at);
        }
      }
    }
  }
}

// Updates the rows at some positions of the gradient.
template <class T, int kWidth, class Kind>
SL_APART void update_touched(const UpdatePlan& given, const Kind rule, Range positions) {
  const Update op = given;
  const GradientRows<T> gradients(given);
  const Elements<T, Kind::kKeeps, kWidth> elements(op.tensors, op.step);
  const auto* row_ids = op.gradient.row_ids.as<int64_t>();
  const int64_t width = elements.width();
  for (int64_t k = positions.begin; k < positions.end; ++k) {
    const int64_t row = read_once(row_ids[k]);
    if (!in_range(row, op.tensors.weight.rows)) continue;
    const Later later =
        elements.later(k, op.gradient.row_ids.size, [&](int64_t i) { return row_ids[i]; });
    const T* gradient = gradients.at(k, row);
    elements.change(row * width, width, later,
                    [&](auto& x, auto read) { step_touched(rule, x, read(gradient)); });
  }
}

// Updates every element of some rows. Their gradient is made dense a chunk at a time, in the L1
// cache.
template <class T, class Stretch>
void update_every(const UpdatePlan& op, Range rows, const Stretch& stretch) {
  constexpr int64_t kChunk = 1024;
  const auto* row_ids = op.gradient.row_ids.as<int64_t>();
  const int64_t touched = op.gradient.row_ids.size;
  const int64_t width = op.tensors.weight.width;
  const GradientRows<T> gradients(op);
  const T* source = nullptr;  // a row may run on into later chunks
  int64_t k = std::lower_bound(row_ids, row_ids + touched, rows.begin) - row_ids;
  for (int64_t first = rows.begin * width; first < rows.end * width; first += kChunk) {
    const int64_t count = std::min(kChunk, rows.end * width - first);
    T dense[kChunk] = {};
    for (; k < touched; ++k) {
      const int64_t row = read_once(row_ids[k]);
      if (!in_range(row, rows.end)) break;
      const int64_t start = row * width - first;
      if (start >= count) break;
      if (start >= 0 || source == nullptr) source = gradients.at(k, row);
      if (width == 1 && start >= 0) {
        dense[start] = *source;
        continue;
      }
      const int64_t end = std::min(start + width, count);
      for (int64_t i = std::max<int64_t>(start, 0); i < end; ++i) dense[i] = source[i - start];
      if (start + width > count) break;
    }
    stretch(first, count, dense);
  }
}

template <class T, int kMostWidth, class Kind>
void update_elements(const UpdatePlan& op, const Kind& rule, Range part) {
  const bool is_dense = op.is_dense() && op.columns == nullptr;
  const auto stretch = [&](int64_t first, int64_t count, const T* gradient) {
    if (count > 0) update_stretch(op.tensors, rule, op.step, first, count, gradient, is_dense);
  };
  const int64_t width = op.gradient.values.width;
  if constexpr (std::is_floating_point_v<T>) {
    if (op.has_blanks) {
      return update_unless_blank(op.tensors, rule, part.begin * width, part.size() * width,
                                 op.gradient.values.row<T>(0));
    }
  }
  if (is_dense) {
    const T* gradient = GradientRows<T>(op).at(part.begin, part.begin);
    stretch(part.begin * width, part.size() * width, gradient);
  } else if (op.every_row) {
    update_every<T>(op, part, stretch);
  } else {
    with_width_if_narrow<kMostWidth>(
        width, [&]<int kWidth>(Count<kWidth>) { update_touched<T, kWidth>(op, rule, part); });
  }
}

template <class T, template <class> class Kind>
void update_typed(const UpdatePlan& op, const Kind<Sum<T>>& rule, Range part) {
  if constexpr (kIsRowwise<Kind>) {
    update_rowwise<T>(op, rule, part);
  } else if constexpr (std::is_same_v<T, float> && !HasSlope<Kind<float>>) {
    update_elements<T, kMostKnownWidth>(op, rule, part);
  } else {
    if constexpr (std::is_same_v<T, float>) {
      if (const Usual<Kind<T>> usual{rule}; usual.is_same_on(op.tensors))
        return update_elements<T, kMostKnownWidth>(op, usual, part);
    }
    update_elements<T, 1>(op, rule, part);
  }
}

}  // namespace

// `part` is of the weight's rows if the update is of every row or has blanks, and otherwise of
// the gradient's.
void update(const UpdatePlan& op, Range part) {
  with_real_type(op.tensors.weight.type, [&]<class T>(T) {
    op.rule.visit<Sum<T>>([&](const auto& rule) { update_typed<T>(op, rule, part); });
  });
}

}  // namespace sl::cpu::SL_ISA
