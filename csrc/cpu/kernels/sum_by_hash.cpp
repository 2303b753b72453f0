// The touched rows of a narrow gradient, in no order. A thread sieves out the entries of its own
// columns, and a hash table finds those that share one. Nothing here grows with the features.
#include <algorithm>
#include <bit>
#include <functional>

#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/sieved.h"

namespace sl::cpu::SL_ISA {
namespace {

static_assert(kSieveStep <= HashedSums::kSpareEntries);

// Gives each entry the slot of its column, and returns the number of slots. In a round, each cell
// of the table goes to the first entry that wants it, and the other columns wait for the next
// round. So the table is never cleared or searched.
SL_APART int64_t number_columns(const HashedSums plan, int64_t count) {
  const int32_t* const places = plan.places;
  int64_t distinct = 0;
  uint32_t factor = kGoldenFraction;
  const auto take_round = [&](const auto& entry_at) SL_ALWAYS_INLINE {
    const int shift = 32 - std::countr_zero(HashedSums::cells_for(count));
    const auto cell_of = [&](int32_t place) SL_ALWAYS_INLINE {
      return plan.table + (static_cast<uint32_t>(place) * factor >> shift);
    };
    for (int64_t i = count - 1; i >= 0; --i)
      *cell_of(places[entry_at(i)]) = static_cast<uint16_t>(entry_at(i));
    int64_t left = 0;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t entry = entry_at(i);
      const int64_t first = *cell_of(places[entry]);
      if (places[first] != places[entry]) [[unlikely]] {
        plan.waiting[left++] = static_cast<uint16_t>(entry);
        continue;
      }
      // These last only if the entry is the first of its column, which a branch could not foresee.
      plan.slots[entry] = static_cast<uint16_t>(distinct);
      plan.row_ids[distinct] = plan.columns.begin + places[entry];
      plan.slots[entry] = plan.slots[first];
      distinct += static_cast<int64_t>(first == entry);
    }
    count = left;
    factor *= kGoldenFraction;
  };
  take_round([](int64_t i) { return i; });
  while (count > 0) take_round([&](int64_t i) -> int64_t { return plan.waiting[i]; });
  return distinct;
}

// As Sieved::fill, for int64 indices.
SL_APART int64_t sieve_one_by_one(const HashedSums plan) {
  const Rows& x = plan.x;
  const auto own_columns = static_cast<uint64_t>(plan.columns.size());
  int64_t count = 0;
  for (int64_t row = 0; row < x.count; ++row) {
    const float factor = plan.upstream.width == 1 ? *plan.upstream.row<float>(row) : 1;
    for (int64_t k = x.offsets[row], end = x.offsets[row + 1]; k < end; ++k) {
      const uint64_t place =
          static_cast<uint64_t>(read_once(x.indices.as<int64_t>()[k])) - plan.columns.begin;
      plan.places[count] = static_cast<int32_t>(place);
      plan.values[count] = x.values.as<float>()[k] * factor;
      plan.rows[count] = static_cast<int32_t>(row);
      count += static_cast<int64_t>(place < own_columns);
    }
  }
  return count;
}

template <int kWidth>
SL_APART HashedSums::Counts sum_rows_by_hash(const HashedSums plan) {
  const auto* upstream = plan.upstream.row<float>(0);
  const Sieved<kWidth> kept{plan.places, plan.values, plan.rows, plan.x.nnz() + 1};
  const int64_t count = plan.x.indices.type == Type::kInt32
                            ? kept.fill(plan.x, upstream, plan.columns, std::identity{})
                            : sieve_one_by_one(plan);
  const int64_t distinct = number_columns(plan, count);
  std::fill_n(plan.sums, distinct * kWidth, 0);
  for (int64_t i = 0; i < count; ++i)
    kept.add_to(plan.sums + int64_t{plan.slots[i]} * kWidth, i, upstream);
  return {count, distinct};
}

}  // namespace

HashedSums::Counts sum_by_hash(const HashedSums& plan) {
  return with_width<kNarrowSumBytes / sizeof(float)>(
      plan.upstream.width,
      [&]<int kWidth>(Count<kWidth>) { return sum_rows_by_hash<kWidth>(plan); });
}

}  // namespace sl::cpu::SL_ISA
