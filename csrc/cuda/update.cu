// A thread for each pack of each row to update. When that is every row, a thread searches
// the gradient's sorted row ids for its own, so no dense gradient is needed. A row-wise rule gets a
// team for each row, which measures the row before it moves it. With a clock, one thread first
// works out the step's pace for all of them. Given factors, the batch is sorted by column, and
// a thread sums its part of the gradient from its column's run, in registers.
#include "core/arithmetic.h"
#include "core/optim/rounding.h"
#include "cuda/elements.cuh"
#include "cuda/operations.h"
#include "cuda/transpose.h"

namespace sl::cuda {
namespace {

template <class Real>
__global__ void __launch_bounds__(kBlock, kLeastResidentBlocks)
    advance_clock(const Clock clock, const bool is_rounded, Pace<Real>* const out) {
  if (threadIdx.x != 0) return;
  const double lr =
      clock.lr.type == Type::kFloat32 ? *clock.lr.as<float>() : *clock.lr.as<double>();
  const double step = clock.steps != nullptr ? *clock.steps + 1.0 : 1.0;
  if (clock.steps != nullptr) *clock.steps = count_after_step(*clock.steps, is_rounded);
  const Pace<double> pace = clock.schedule.at(lr, step);
  *out = {Real(pace.rate), Real(pace.shrink), Real(pace.eps), pace.step};
}

template <class Kind>
concept Shrinks = requires(Kind rule) { rule.shrink; };

template <class Kind>
concept HasEps = requires(Kind rule) { rule.eps; };

template <class Kind, class Real>
__device__ Kind at_pace(Kind rule, const Pace<Real>* pace) {
  if (pace == nullptr) return rule;
  rule.rate = pace->rate;
  if constexpr (Shrinks<Kind>) rule.shrink = pace->shrink;
  if constexpr (HasEps<Kind>) rule.eps = pace->eps;
  return rule;
}

template <class Real>
__device__ Rounding rounding_for(const Update& op, const Pace<Real>* pace) {
  return Rounding(pace != nullptr ? pace->step : op.step);
}

// The position of a row among ascending ids, or -1.
__device__ int64_t find(const Array& row_ids, int64_t row) {
  int64_t first = 0;
  for (int64_t end = row_ids.size; first < end;) {
    const int64_t middle = (first + end) / 2;
    if (row_ids.as<int64_t>()[middle] < row) {
      first = middle + 1;
    } else {
      end = middle;
    }
  }
  return first < row_ids.size && row_ids.as<int64_t>()[first] == row ? first : -1;
}

// The row that an item of work updates, and where its gradient is, or -1.
struct Target {
  int64_t row;
  int64_t position;
};

__device__ Target target_of(const Update& op, int64_t item) {
  // With ids, as many as the weight has rows may still end in padding.
  if (op.has_every_row() && op.gradient.row_ids.data == nullptr) return {item, item};
  if (op.every_row) return {item, find(op.gradient.row_ids, item)};
  return {op.gradient.row_ids.as<int64_t>()[item], item};
}

// With factors, `op.x` is the transposed batch. The sum is rounded as a written gradient would be.
template <class T, int kPack>
__device__ Pack<T, kPack> gradient_at(const Update& op, int64_t position, int64_t output) {
  if (position < 0) return {};
  if (!op.has_factors()) return pack_at<kPack>(op.gradient.values.row<T>(position) + output);
  Pack<Sum<T>, kPack> sums{};
  const auto* offsets = op.x.offsets.as<uint32_t>() + position;
  for (uint32_t k = offsets[0], end = offsets[1]; k < end; ++k) {
    const Sum<T> value = widen(op.x.values.as<T>()[k]);
    const Pack<T, kPack> terms =
        pack_at<kPack>(op.upstream.row<T>(op.x.indices.as<uint32_t>()[k]) + output);
    SL_UNROLL
    for (int i = 0; i < kPack; ++i) sums.v[i] += value * widen(terms.v[i]);
  }
  Pack<T, kPack> gradient;
  SL_UNROLL
  for (int i = 0; i < kPack; ++i) gradient.v[i] = narrow<T>(sums.v[i]);
  return gradient;
}

template <class T, int kPack, class Kind>
__global__ void __launch_bounds__(kBlock, kLeastResidentBlocks)
    update_packs(const Update op, const Kind given, const Pace<Sum<T>>* const pace,
                 const int64_t rows) {
  const int64_t width = op.tensors.weight.width;
  const int64_t element = (int64_t{blockIdx.x} * kBlock + threadIdx.x) * kPack;
  const int64_t item = element / width;
  const int64_t output = element % width;
  if (item >= rows) return;
  const Target at = target_of(op, item);
  if (!in_range(at.row, op.tensors.weight.rows)) return;

  if (op.stamps != nullptr && at.position >= 0 && output == 0) op.stamps[at.row] = op.mark;
  const Pack<T, kPack> gradient = gradient_at<T, kPack>(op, at.position, output);
  const Kind rule = at_pace(given, pace);
  const Rounding rounding = rounding_for(op, pace);
  const int64_t first = at.row * width + output;
  change_pack<T, kPack>(op.tensors, first, [&](Element<Sum<T>>& x, int i) {
    rule.step(x, widen(gradient.v[i]), SquareRoot{});
    x.weight = rounding.to<T>(x.weight, first + i);
  });
}

template <class T, class Kind>
__global__ void __launch_bounds__(kBlock, kLeastResidentBlocks)
    update_whole_rows(const Update op, const Kind given, const Pace<Sum<T>>* const pace,
                      const int64_t rows, const Team team) {
  const Kind rule = at_pace(given, pace);
  const int64_t item = int64_t{blockIdx.x} * team.in_block() + (threadIdx.x >> team.shift());
  const uint32_t lane = threadIdx.x & (team.width_lanes() - 1);
  const Target at = item < rows ? target_of(op, item) : Target{-1, -1};
  const bool has_row = in_range(at.row, op.tensors.weight.rows);
  const int64_t width = has_row ? op.tensors.weight.width : 0;
  const auto gradient = [&](int64_t i) {
    return widen(gradient_at<T, 1>(op, at.position, i).v[0]);
  };
  T* const weight = op.tensors.weight.row<T>(has_row ? at.row : 0);
  auto* const sums = static_cast<Sum<T>*>(op.tensors.second);

  // Only the first lane reads the row's sum, since it writes it. The others learn it by adding.
  Pack<Sum<T>, 2> squares_and_sum{};
  if (has_row && lane == 0) squares_and_sum.v[1] = sums[at.row];
  for (int64_t i = lane; i < width; i += team.width_lanes()) {
    const Sum<T> part = slope(gradient(i), rule.sign, widen(weight[i]), rule.decay);
    squares_and_sum.v[0] += part * part;
  }
  sum_across_lanes(squares_and_sum, 0, team.shift());
  if (!has_row) return;

  Sum<T> sum = squares_and_sum.v[1];
  const Sum<T> mean = squares_and_sum.v[0] / static_cast<Sum<T>>(width);
  const auto for_row = rule.for_row(sum, mean, SquareRoot{});
  if (lane == 0) sums[at.row] = sum;
  const Rounding rounding = rounding_for(op, pace);
  for (int64_t i = lane; i < width; i += team.width_lanes()) {
    Element<Sum<T>> x{widen(weight[i]), 0, 0, 0};
    for_row.step(x, gradient(i), SquareRoot{});
    weight[i] = narrow<T>(rounding.to<T>(x.weight, at.row * width + i));
  }
}

template <class T, template <class> class Kind>
void launch_for(const Update& op, const Kind<Sum<T>>& rule, const Pace<Sum<T>>* pace,
                Stream stream) {
  using Typed = Kind<Sum<T>>;
  const int64_t rows = op.every_row ? op.tensors.weight.rows : op.gradient.row_ids.size;
  const int64_t width = op.tensors.weight.width;
  if constexpr (kIsRowwise<Kind>) {
    const Team team = team_across(width);
    const int64_t blocks = width == 0 ? 0 : ceil_div(rows, team.in_block());
    launch(update_whole_rows<T, Typed>, blocks, 0, stream, op, rule, pace, rows, team);
  } else {
    // Each size of pack is compiled for each rule, so there are only two.
    constexpr int kPack = kMostPackBytes / sizeof(Sum<T>);
    const bool packs = pack_for(op.tensors, op.has_factors() ? op.upstream.data
                                                             : op.gradient.values.data) >= kPack;
    launch(packs ? update_packs<T, kPack, Typed> : update_packs<T, 1, Typed>,
           ceil_div(rows * width / (packs ? kPack : 1), kBlock), 0, stream, op, rule, pace, rows);
  }
}

// Its ids are padded, so nothing waits for their number.
Update with_batch_by_column(Update op, const Context& context) {
  const int64_t room = most_columns(op.x);
  if (room == 0) return op;
  auto* row_ids = static_cast<int64_t*>(context.buffers(8 * room)[0]);
  op.x = transpose(sort_by_column(op.x, nullptr, context), {row_ids, room}, context).x;
  op.gradient.row_ids = {row_ids, Type::kInt64, room};
  return op;
}

template <class T>
void update_as(const Update& given, const Clock* clock, const Context& context) {
  const Update op = given.has_factors() ? with_batch_by_column(given, context) : given;
  Pace<Sum<T>>* pace = nullptr;
  if (clock != nullptr) {
    pace = static_cast<Pace<Sum<T>>*>(context.buffers(int64_t{sizeof *pace})[0]);
    launch(advance_clock<Sum<T>>, 1, 0, context.stream, *clock, sizeof(T) == 2, pace);
  }
  op.rule.visit<Sum<T>>([&](const auto& rule) { launch_for<T>(op, rule, pace, context.stream); });
}

}  // namespace

void update(const Update& op, const Context& context) {
  with_real_type(op.tensors.weight.type,
                 [&](auto zero) { update_as<decltype(zero)>(op, nullptr, context); });
}

void update_by_clock(const Update& op, const Clock& clock, const Context& context) {
  with_real_type(op.tensors.weight.type,
                 [&](auto zero) { update_as<decltype(zero)>(op, &clock, context); });
}

}  // namespace sl::cuda
