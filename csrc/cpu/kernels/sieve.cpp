// As scatter.cpp and sum_in_ranges.cpp, for narrow float32 rows and int32 indices in any order. A
// thread sieves out its entries with vectors, and adds them in a loop that no end of a row breaks.
#include <algorithm>
#include <bit>
#include <utility>

#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/tiles.h"

namespace sl::cpu::SL_ISA {
namespace {

constexpr int64_t kChunk = 1024;
constexpr int kMostWidth = kSievedBytes / sizeof(float);
constexpr int64_t kStep = kLanes<float>;

// Each thread reads the whole batch, much of which is still in another core's cache.
SL_INLINE void fetch_later_entries(const Rows& x, int64_t k) {
  constexpr int64_t kAhead = 1024;
  prefetch_near(row_address(x.indices.as<int32_t>(), k + kAhead, 1));
  prefetch_near(row_address(x.values.as<float>(), k + kAhead, 1));
}

template <bool kHasBlanks, class Value>
SL_INLINE Value finished(Value sum) {
  return kHasBlanks ? unblanked(sum) : sum;
}

// In pieces that do not overlap, since a load must wait long for a store that covers part of it.
template <int kWidth, bool kHasBlanks>
SL_INLINE void add_scaled(float* target, float scale, const float* source) {
  if constexpr (kWidth == 1) {
    *target = finished<kHasBlanks>(multiply_add(scale, *source, *target));
  } else if constexpr (kWidth > 1) {
    constexpr int kPiece = std::min<int>(std::bit_floor(unsigned{kWidth}), kLanes<float>);
    const Tile<float, 1, kPiece> piece(kPiece);
    const auto sum =
        multiply_add(piece.spread(scale), piece.read(source, 0), piece.read(target, 0));
    piece.write(target, 0, finished<kHasBlanks>(sum));
    add_scaled<kWidth - kPiece, kHasBlanks>(target + kPiece, scale, source + kPiece);
  }
}

// Some of a thread's entries, in stored order.
template <int kWidth>
struct Sieved {
  int32_t places[kChunk + kStep];  // the columns, counted from the thread's first
  float values[kChunk + kStep];    // for one output, already times the upstream gradient
  int32_t rows[kChunk + kStep];    // unused for one output

  template <bool kHasBlanks = false>
  SL_INLINE void add_to(float* target, int64_t i, const float* upstream) const {
    if constexpr (kWidth == 1) {
      *target = finished<kHasBlanks>(*target + values[i]);
    } else {
      add_scaled<kWidth, kHasBlanks>(target, values[i], upstream + int64_t{rows[i]} * kWidth);
    }
  }

  // Calls use(count) whenever it is full, and at the end. Returns the sum of what that returns.
  template <class Use>
  SL_INLINE int64_t fill(const Rows& x, const float* upstream, Range own, const Use& use) {
    int64_t used = 0;
    int64_t count = 0;
    for (int64_t row = 0; row < x.count; ++row) {
      const float factor = kWidth == 1 ? upstream[row] : 1;
      for (int64_t k = x.offsets[row], end = x.offsets[row + 1]; k < end; k += kStep) {
        fetch_later_entries(x, k);
        if constexpr (kWidth > 1) std::fill_n(rows + count, kStep, static_cast<int32_t>(row));
        count +=
            keep_within(own, x.indices.as<int32_t>() + k, x.values.as<float>() + k, factor,
                        static_cast<int>(std::min(end - k, kStep)), places + count, values + count);
        if (count >= kChunk) [[unlikely]]
          used += use(std::exchange(count, 0));
      }
    }
    return used + use(count);
  }
};

template <int kWidth, bool kHasBlanks>
SL_APART int64_t sieve_rows(const ScatterPlan plan, Range columns) {
  const auto* upstream = plan.upstream.row<float>(0);
  auto* const out = plan.out.row<float>(0);
  Sieved<kWidth> kept;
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
  Sieved<kWidth> kept;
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
  Sieved<1> kept;
  int64_t marked = 0;
  for (int64_t k = 0, end = own.x.nnz(); k < end;) {
    int64_t count = 0;
    for (; k < end && count < kChunk; k += kStep) {
      fetch_later_entries(own.x, k);
      count +=
          keep_within(own.columns, own.x.indices.as<int32_t>() + k, own.x.values.as<float>() + k, 1,
                      static_cast<int>(std::min(end - k, kStep)), kept.places + count, kept.values);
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
