// As scatter.cpp and sum_in_ranges.cpp, for narrow float32 rows and int32 indices in any order. A
// thread sieves out its entries with vectors, and adds them in a loop that no end of a row breaks.
#include <algorithm>

#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/sieved.h"

namespace sl::cpu::SL_ISA {
namespace {

constexpr int kMostWidth = kSievedBytes / sizeof(float);
constexpr int64_t kChunk = 1024;

// Room for as many entries as stay in the L1 cache.
struct Chunk {
  int32_t places[kChunk + kSieveStep];
  float values[kChunk + kSieveStep];
  int32_t rows[kChunk + kSieveStep];

  template <int kWidth>
  SL_INLINE Sieved<kWidth> sieved() {
    return {places, values, rows, kChunk};
  }
};

template <int kWidth, bool kHasBlanks>
SL_APART int64_t sieve_rows(const ScatterPlan plan, Range columns) {
  const auto* upstream = plan.upstream.row<float>(0);
  auto* const out = plan.out.row<float>(0);
  Chunk chunk;
  const auto kept = chunk.sieved<kWidth>();
  const auto place_of = [&](int64_t i) SL_ALWAYS_INLINE { return int64_t{kept.places[i]}; };
  const auto add = [&](int64_t place, int64_t i) SL_ALWAYS_INLINE {
    kept.template add_to<kHasBlanks>(out + place * kWidth, i, upstream);
  };
  // A loop for each purpose, since asking at each entry would be half of the work.
  return kept.fill(plan.x, upstream, columns, [&](int64_t count) SL_ALWAYS_INLINE {
    int64_t i = 0;
    if (const int64_t ahead = plan.prefetch_distance; ahead > 0) {
      for (int64_t j = 0; j < std::min(ahead, count); ++j)
        prefetch_row(out, place_of(j), kWidth, kWidth * sizeof(float));
      for (; i + ahead < count; ++i) {
        prefetch_row(out, place_of(i + ahead), kWidth, kWidth * sizeof(float));
        add(place_of(i), i);
      }
    }
    for (; i + 4 <= count; i += 4) {
      const int64_t places[] = {place_of(i), place_of(i + 1), place_of(i + 2), place_of(i + 3)};
      SL_UNROLL
      for (int j = 0; j < 4; ++j) add(places[j], i + j);
    }
    for (; i < count; ++i) add(place_of(i), i);
    for (i = 0; plan.sign == Sign::kMarks && i < count; ++i) plan.mark(place_of(i));
    return count;
  });
}

template <int kWidth>
SL_APART int64_t sum_sieved(const ColumnRange own, const RangeSums plan) {
  const auto* upstream = plan.upstream.row<float>(0);
  auto* const sums = plan.out.values.row<float>(plan.slots.begin);
  auto* const row_ids = plan.out.row_ids.as<int64_t>() + plan.slots.begin;
  std::fill_n(sums, plan.slots.size() * kWidth, 0);
  std::fill_n(row_ids, plan.slots.size(), 0);  // in case a column has left the batch since
  Chunk chunk;
  const auto kept = chunk.sieved<kWidth>();
  const int64_t added =
      kept.fill(own.x, upstream, own.columns, [&](int64_t count) SL_ALWAYS_INLINE {
        // The sums' addresses are all known before the first is needed, so no load waits for a
        // store.
        for (int64_t i = 0; i < count; ++i) {
          const int64_t column = own.columns.begin + kept.places[i];
          const int64_t slot = own.slot_of(column);
          if (slot < 0) [[unlikely]]
            return int64_t{0};
          kept.places[i] = static_cast<int32_t>(slot);
          row_ids[slot] = column;
        }
        for (int64_t i = 0; i < count; ++i)
          kept.add_to(sums + int64_t{kept.places[i]} * kWidth, i, upstream);
        return count;
      });
  const auto alpha = static_cast<float>(plan.alpha);
  for (int64_t i = 0; alpha != 1 && i < plan.slots.size() * kWidth; ++i) sums[i] *= alpha;
  return added;
}

}  // namespace

int64_t sieve(const ScatterPlan& plan, Range columns) {
  return with_width<kMostWidth>(plan.out.width, [&]<int kWidth>(Count<kWidth>) {
    return plan.sign == Sign::kBlanks ? sieve_rows<kWidth, true>(plan, columns)
                                      : sieve_rows<kWidth, false>(plan, columns);
  });
}

// Returns the number of entries that it has marked.
int64_t mark_sieved_range(const ColumnRange& given) {
  const ColumnRange own = given;
  Chunk kept;
  int64_t marked = 0;
  for (int64_t k = 0, end = own.x.nnz(); k < end;) {
    int64_t count = 0;
    for (; k < end && count < kChunk; k += kSieveStep) {
      fetch_later_entries(own.x, k);
      count += keep_within(
          own.columns, own.x.indices.as<int32_t>() + k, own.x.values.as<float>() + k, 1,
          static_cast<int>(std::min(end - k, kSieveStep)), kept.places + count, kept.values);
    }
    for (int64_t i = 0; i < count; ++i) own.mark(own.columns.begin + kept.places[i]);
    marked += count;
  }
  return marked;
}

// Returns the number of entries that it has added.
int64_t sum_sieved_range(const ColumnRange& own, const RangeSums& plan) {
  return with_width<kMostWidth>(plan.upstream.width, [&]<int kWidth>(Count<kWidth>) {
    return sum_sieved<kWidth>(own, plan);
  });
}

}  // namespace sl::cpu::SL_ISA
