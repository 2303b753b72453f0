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
                               int64_t first, int64_t count, const T* gradient) {
  const Elements<T, Kind::kKeeps> elements(tensors, step);
  elements.change(first, count, elements.later(first),
                  [&](auto& x, auto read) { rule.step(x, read(gradient), SquareRoot{}); });
}

// For rows so narrow, and so often touched, that it is faster to step a copy of them all in whole
// vectors. Only the marked are written back, since another process may be stepping the others.
template <class T, int kWidth, class Kind>
SL_FLATTEN void update_marked(const UpdatePlan& op, const Kind rule, Range rows) {
  constexpr int64_t kChunk = 256;
  T room[4][kChunk * kWidth];
  WeightAndMoments copies = op.tensors;
  copies.weight.data = room[0];
  copies.first = copies.first != nullptr ? room[1] : nullptr;
  copies.second = copies.second != nullptr ? room[2] : nullptr;
  copies.largest = copies.largest != nullptr ? room[3] : nullptr;
  const Elements<T, Kind::kKeeps> elements(op.tensors);
  const Elements<T, Kind::kKeeps> stepped(copies);
  for (int64_t done = 0; done < rows.size(); done += kChunk) {
    const int64_t count = std::min(kChunk, rows.size() - done);
    const int64_t first = (rows.begin + done) * kWidth;
    const T* gradient = op.gradient.values.row<T>(done);
    elements.change_into(stepped, first, count * kWidth,
                         [&](auto& x, auto read) { rule.step(x, read(gradient), SquareRoot{}); });
    for (int64_t row = 0; row < count; row += 64) {
      for (uint64_t marks = op.marks[(done + row) / 64]; marks != 0; marks &= marks - 1) {
        const int64_t at = (row + std::countr_zero(marks)) * kWidth;
        SL_UNROLL
        for (int i = 0; i < kWidth; ++i) stepped.copy_to(elements, at + i, first + at + i);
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
                    [&](auto& x, auto read) { rule.step(x, read(gradient), SquareRoot{}); });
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
  const auto stretch = [&](int64_t first, int64_t count, const T* gradient) {
    if (count > 0) update_stretch(op.tensors, rule, op.step, first, count, gradient);
  };
  const int64_t width = op.gradient.values.width;
  if constexpr (std::is_floating_point_v<T>) {
    const auto marked = [&]<int kWidth>(Count<kWidth>) {
      update_marked<T, kWidth>(op, rule, part);
    };
    if (op.marks != nullptr) return with_width<kWidestMarkedRow>(width, marked);
  }
  if (op.has_every_row() && op.columns == nullptr) {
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

// `part` is of the weight's rows if the update is of every row or of marked ones, and otherwise of
// the gradient's.
void update(const UpdatePlan& op, Range part) {
  with_real_type(op.tensors.weight.type, [&]<class T>(T) {
    op.rule.visit<Sum<T>>([&](const auto& rule) { update_typed<T>(op, rule, part); });
  });
}

}  // namespace sl::cpu::SL_ISA
