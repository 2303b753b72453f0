// update: a thread for each pack of each row to update. When that is every row, a thread searches
// the gradient's sorted columns for its own, so no dense gradient is needed.
//
// catch_up: a team for each index. Its first lane claims the row by swapping its stamp, so that of
// all the teams with that index only one applies the drift.
#include "core/arithmetic.h"
#include "cuda/operations.h"
#include "cuda/pack.cuh"
#include "cuda/rows.h"

namespace sl::cuda {
namespace {

struct SquareRoot {
  SL_INLINE float operator()(float x) const { return sqrtf(x); }
  SL_INLINE double operator()(double x) const { return sqrt(x); }
};

// Calls change(element, i) on each element of the pack at a position.
template <class T, int kPack, class Change>
__device__ __forceinline__ void change_pack(const Trained& trained, int64_t at, Change change) {
  using Moments = Pack<Sum<T>, kPack>;
  const auto place = [&](void* moment) -> Moments& {
    return pack_at<kPack>(static_cast<Sum<T>*>(moment) + at);
  };
  auto& weights_place = pack_at<kPack>(trained.weight.row<T>(0) + at);
  Pack<T, kPack> weights = weights_place;
  Moments first{};
  Moments second{};
  Moments largest{};
  if (trained.first != nullptr) first = place(trained.first);
  if (trained.second != nullptr) second = place(trained.second);
  if (trained.largest != nullptr) largest = place(trained.largest);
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
  if (trained.first != nullptr) place(trained.first) = first;
  if (trained.second != nullptr) place(trained.second) = second;
  if (trained.largest != nullptr) place(trained.largest) = largest;
}

// The position of a row among ascending columns, or -1.
__device__ int64_t find(const Array& columns, int64_t row) {
  int64_t first = 0;
  for (int64_t end = columns.size; first < end;) {
    const int64_t middle = (first + end) / 2;
    if (columns.as<int64_t>()[middle] < row) {
      first = middle + 1;
    } else {
      end = middle;
    }
  }
  return first < columns.size && columns.as<int64_t>()[first] == row ? first : -1;
}

template <class T, int kPack>
__global__ void __launch_bounds__(kBlock, kLeastResidentBlocks)
    update_packs(const Update op, const Rule<Sum<T>> rule, const int64_t rows) {
  const int64_t width = op.trained.weight.width;
  const int64_t element = (int64_t{blockIdx.x} * kBlock + threadIdx.x) * kPack;
  const int64_t item = element / width;
  const int64_t output = element % width;
  if (item >= rows) return;
  const int64_t row = op.every_row ? item : op.gradient.columns.as<int64_t>()[item];
  const int64_t position = op.every_row ? find(op.gradient.columns, row) : item;
  if (!in_range(row, op.trained.weight.rows)) return;

  Pack<T, kPack> gradient{};
  if (position >= 0) gradient = pack_at<kPack>(op.gradient.rows.row<T>(position) + output);
  change_pack<T, kPack>(op.trained, row * width + output, [&](Element<Sum<T>>& x, int i) {
    step(x, widen(gradient.v[i]), rule, op.trained, SquareRoot{});
  });
}

template <class T, int kPack>
__global__ void __launch_bounds__(kBlock, kLeastResidentBlocks)
    catch_up_rows(const CatchUp op, const Team team) {
  const int64_t k = int64_t{blockIdx.x} * team.in_block() + (threadIdx.x >> team.shift());
  const uint32_t lane = threadIdx.x & (team.width_lanes() - 1);
  int64_t row = -1;
  if (k < op.indices.size) row = op.indices.data == nullptr ? k : number_at(op.indices, k);

  // The other lanes add zeros, so the sum tells them what the first found.
  Pack<int32_t, 1> stamp{};
  if (lane == 0) {
    const bool is_due = in_range(row, op.trained.weight.rows) && op.stamps[row] != op.mark;
    stamp.v[0] = is_due ? atomicExch(op.stamps + row, op.mark) : -1;
  }
  sum_across_lanes(stamp, 0, team.shift());
  if (!in_range(stamp.v[0], op.steps)) return;

  const auto by = op.drifts[stamp.v[0]].template as<T>();
  const int64_t width = op.trained.weight.width;
  for (int64_t output = lane * kPack; output < width; output += kPack << team.shift()) {
    change_pack<T, kPack>(op.trained, row * width + output, [&](Element<T>& x, int /*i*/) {
      drift(x, by, op.trained, SquareRoot{});
    });
  }
}

int pack_for(const Trained& trained, const void* gradient) {
  // A pack of moments may be twice the bytes of a pack of weights.
  const auto moments =
      plan_packing(Type::kFloat32, 4, {trained.first, trained.second, trained.largest});
  const Matrix& weight = trained.weight;
  return moments.pack < 4 ? 1
                          : plan_packing(weight.type, weight.width, {weight.data, gradient}).pack;
}

template <class T, int kPack>
void launch_for(Pack<T, kPack> /*kind*/, const Update& op, Stream stream) {
  const int64_t rows = op.every_row ? op.trained.weight.rows : op.gradient.columns.size;
  const int64_t blocks = ceil_div(rows * op.trained.weight.width / kPack, kBlock);
  launch(update_packs<T, kPack>, blocks, 0, stream, op, op.rule.as<Sum<T>>(), rows);
}

template <class T, int kPack>
void launch_for(Pack<T, kPack> /*kind*/, const CatchUp& op, Stream stream) {
  if constexpr (std::is_floating_point_v<T>) {
    const Team team = team_across(op.trained.weight.width / kPack);
    launch(catch_up_rows<T, kPack>, ceil_div(op.indices.size, team.in_block()), 0, stream, op,
           team);
  }
}

}  // namespace

void update(const Update& op, const Context& context) {
  with_pack(op.trained.weight.type, pack_for(op.trained, op.gradient.rows.data),
            [&](auto kind) { launch_for(kind, op, context.stream); });
}

void catch_up(const CatchUp& op, const Context& context) {
  with_pack(op.trained.weight.type, pack_for(op.trained, nullptr),
            [&](auto kind) { launch_for(kind, op, context.stream); });
}

}  // namespace sl::cuda
