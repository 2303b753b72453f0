// Moving a weight and its moments in and out of vectors together.
#pragma once

#include <algorithm>

#include "core/operations.h"
#include "core/optim/rounding.h"
#include "cpu/kernels/vector.h"

namespace sl::cpu::SL_ISA {

struct SquareRoot {
  template <class Value>
  SL_INLINE Value operator()(Value x) const {
    if constexpr (std::is_floating_point_v<Value>) {
      return std::sqrt(x);
    } else {
      return square_root(x);
    }
  }
};

// Ways to move a row's elements: as whole vectors, short ones, the first lanes of one, or singly.
struct Whole {
  template <class Stored>
  SL_INLINE auto read(const Stored* p) const {
    return load(p);
  }
  template <class Stored>
  SL_INLINE void write(Stored* p, Vector<Stored> v) const {
    store(p, v);
  }
};

template <int kCount>
struct Short {
  SL_INLINE auto read(const float* p) const { return load_short<kCount>(p); }
  template <class Value>
  SL_INLINE void write(float* p, Value v) const {
    store_short<kCount>(p, v);
  }
};

struct Partial {
  int count;
  template <class Stored>
  SL_INLINE auto read(const Stored* p) const {
    return load(p, first_lanes<Stored>(count));
  }
  template <class Stored>
  SL_INLINE void write(Stored* p, Vector<Stored> v) const {
    store(p, v, first_lanes<Stored>(count));
  }
};

struct Masked {
  FirstLanes lanes;
  template <class Stored>
  SL_INLINE auto read(const Stored* p) const {
    return load(p, lanes);
  }
  template <class Stored>
  SL_INLINE void write(Stored* p, Vector<Stored> v) const {
    store(p, v, lanes);
  }
};

struct Single {
  template <class Stored>
  SL_INLINE auto read(const Stored* p) const {
    return widen(*p);
  }
  template <class Stored>
  SL_INLINE void write(Stored* p, Sum<Stored> v) const {
    *p = narrow<Stored>(v);
  }
};

// The elements at which the work will be soon, and after that. The processor drops some prefetches
// when memory is busy, so each line is asked for twice. The second request is to write, since other
// cores have read the weight, and a store would wait for them to give it up.
struct Later {
  int64_t soon;
  int64_t after_that;
  bool is_of_moments_too = true;
};

// The float32 rows that are compiled for their width are at most this wide.
inline constexpr int kMostKnownWidth = 16;

// A weight and its moments. Narrow rows are compiled for their width, since finding their vectors
// would take longer than stepping them.
template <class T, KeptMoments kKeeps, int kWidth = 0>
class Elements {
 public:
  SL_INLINE explicit Elements(const WeightAndMoments& tensors, uint32_t step = 0)
      : trained_(tensors),
        rounding_(step),
        rows_ahead_(
            std::clamp<int64_t>(kBytesAhead / tensors.weight.row_bytes(), 1, kMostRowsAhead)) {}

  SL_INLINE int64_t width() const { return kWidth > 0 ? kWidth : trained_.weight.width; }

  // A loop fetches only for later rows, so its first are asked for with this.
  SL_INLINE int64_t rows_ahead() const { return rows_ahead_; }
  SL_INLINE void fetch_row(int64_t row) const {
    each_array<Sum<T>>([&](const auto* start, auto /*member*/) {
      prefetch_row(start, row, width(), std::min<int64_t>(width() * sizeof(T), kBytesAhead));
    });
  }

  // For a loop over positions up to `end`, which is now at `k`. row_at may give any number.
  template <class RowAt>
  SL_INLINE Later later(int64_t k, int64_t end, const RowAt& row_at) const {
    const auto start = [&](int64_t ahead) {
      return static_cast<int32_t>(row_at(std::min(k + ahead, end - 1))) * width();
    };
    return {start(rows_ahead_), start(2 * rows_ahead_)};
  }

  // For a loop over adjacent elements.
  SL_INLINE static Later later(int64_t element) {
    constexpr int64_t kAhead = kBytesAhead / sizeof(Sum<T>);
    return {element + kAhead, element + 2 * kAhead};
  }

  // For a long loop of that kind with no pause. The processor then fetches the moments by itself,
  // and requests for them would hold up those that take the weight from other cores.
  SL_INLINE static Later later_of_weight(int64_t element) {
    return {later(element).soon, 0, false};
  }

  // Calls change(element, read) on each vector of a stretch. read(p) loads the vector that is as
  // far past p as this one is past `first`. Meanwhile it fetches as long a stretch from `later`, a
  // line at a time: fetching it all at once would leave memory idle during the arithmetic.
  template <class Change>
  SL_INLINE void change(int64_t first, int64_t count, const Later& later,
                        const Change& change) const {
    const auto changed = [&](int64_t i, auto way) {
      auto x = read(first + i, way);
      change(x, [&](const T* start) { return way.read(start + i); });
      if constexpr (!std::is_floating_point_v<T>) x.weight = rounded(x.weight, first + i);
      return x;
    };
    if (count < kLanes<T>) {
      fetch_once(later.soon);
      if (count == 1) return write(first, changed(0, Single{}), Single{});
      if ((count & (count - 1)) != 0) fetch_once(later.soon + count - 1);
      return change_few<kLanes<T> / 2>(first, count, changed);
    }
    fetch(later, 0);
    if (count % kInALine != 0) fetch(later, count - 1);
    // The last vector may overlap the one before, so both are read before either is written.
    const int64_t last = count - kLanes<T>;
    int64_t i = 0;
    for (; i + kLanes<T> < last; i += kLanes<T>) {
      if ((i + kLanes<T>) % kInALine == 0) fetch(later, i + kLanes<T>);
      write(first + i, changed(i, Whole{}), Whole{});
    }
    if (i < last && (i + kLanes<T>) % kInALine == 0) fetch(later, i + kLanes<T>);
    const auto at_end = changed(last, Whole{});
    if (i < last) write(first + i, changed(i, Whole{}), Whole{});
    write(first + last, at_end, Whole{});
  }

  // Calls change(element, its sums) for a stretch, and writes only where the sum is not blank.
  template <class Change>
  SL_INLINE void change_unless_blank(int64_t first, int64_t count, const T* sums,
                                     const Change& change) const {
    const auto change_some = [&](int64_t i, int64_t some) {
      const FirstLanes lanes = first_lanes<T>(static_cast<int>(some));
      const auto own = load(sums + i, lanes);
      auto x = read(first + i, Masked{lanes});
      change(x, own);
      write(first + i, x, Masked{without_blanks(lanes, own)});
    };
    // After these, no store straddles two cache lines.
    int64_t i = std::min(count, -first & (kLanes<T> - 1));
    if (i > 0) change_some(0, i);
    for (; i + kLanes<T> <= count; i += kLanes<T>) {
      fetch(later_of_weight(first), i);
      change_some(i, kLanes<T>);
    }
    if (i < count) change_some(i, count - i);
  }

  // As `change`, but the results go to the start of `target`, and are not rounded.
  template <class Change>
  SL_INLINE void change_into(const Elements& target, int64_t first, int64_t count,
                             const Change& change) const {
    const auto move = [&](int64_t i, auto way) {
      auto x = read(first + i, way);
      change(x, [&](const T* start) { return way.read(start + i); });
      target.write(i, x, way);
    };
    int64_t i = 0;
    for (; i + kLanes<T> <= count; i += kLanes<T>) {
      if (i % kInALine == 0) fetch_once(later(first + i).soon);
      move(i, Whole{});
    }
    for (; i < count; ++i) move(i, Single{});
  }

  SL_INLINE void copy_to(const Elements& target, int64_t from, int64_t to) const {
    target.write(to, read(from, Single{}), Single{});
  }

 private:
  static constexpr int64_t kBytesAhead = 2048;
  static constexpr int64_t kMostRowsAhead = 96;  // the narrowest take a few nanoseconds each
  static constexpr int64_t kInALine = kCacheLine / sizeof(Sum<T>);

  // Two short vectors that overlap are faster than a mask, whose store would hold up the next row.
  template <int kHalf, class Changed>
  SL_INLINE void change_few(int64_t first, int64_t count, const Changed& changed) const {
    if constexpr (std::is_same_v<T, float>) {
      if constexpr (kHalf > 2) {
        if (count < kHalf) return change_few<kHalf / 2>(first, count, changed);
      }
      const Short<kHalf> way;
      const auto at_start = changed(0, way);
      if (count > kHalf) write(first + count - kHalf, changed(count - kHalf, way), way);
      write(first, at_start, way);
    } else {
      const Partial way{static_cast<int>(count)};
      write(first, changed(0, way), way);
    }
  }

  SL_INLINE T* weight() const { return static_cast<T*>(trained_.weight.data); }

  SL_INLINE float rounded(float x, int64_t position) const { return rounding_.to<T>(x, position); }

  // A plain loop, which compilers vectorize.
  SL_INLINE Floats rounded(Floats x, int64_t position) const {
    float lanes[kLanes<float>];
    store(lanes, x);
    for (int i = 0; i < kLanes<float>; ++i) lanes[i] = rounded(lanes[i], position + i);
    return load(lanes);
  }

  // Calls body(start, member) with the weight and with each moment that is kept.
  template <class Value, class Body>
  SL_INLINE void each_array(const Body& body) const {
    const auto if_kept = [&](Kept kept, void* moment, Value Element<Value>::* member) {
      if (kept == Kept::kAlways || (kept == Kept::kMaybe && moment != nullptr))
        body(static_cast<Sum<T>*>(moment), member);
    };
    body(weight(), &Element<Value>::weight);
    if_kept(kKeeps.first, trained_.first, &Element<Value>::first);
    if_kept(kKeeps.second, trained_.second, &Element<Value>::second);
    if_kept(kKeeps.largest, trained_.largest, &Element<Value>::largest);
  }

  SL_INLINE void fetch(const Later& later, int64_t offset) const {
    if (!later.is_of_moments_too)
      return prefetch_to_write(row_address(weight(), later.soon + offset, 1));
    each_array<Sum<T>>([&](const auto* start, auto /*member*/) {
      prefetch(row_address(start, later.after_that + offset, 1));
      prefetch_to_write(row_address(start, later.soon + offset, 1));
    });
  }

  // For a row so short that asking twice would be much of the work.
  SL_INLINE void fetch_once(int64_t element) const {
    each_array<Sum<T>>([&](const auto* start, auto /*member*/) {
      prefetch_to_write(row_address(start, element, 1));
    });
  }

  template <class Way>
  SL_INLINE auto read(int64_t at, Way way) const {
    using Value = decltype(way.read(weight()));
    Element<Value> x{};
    each_array<Value>([&](const auto* start, auto member) { x.*member = way.read(start + at); });
    return x;
  }

  template <class Value, class Way>
  SL_INLINE void write(int64_t at, const Element<Value>& x, Way way) const {
    each_array<Value>([&](auto* start, auto member) { way.write(start + at, x.*member); });
  }

  WeightAndMoments trained_;
  Rounding rounding_;
  int64_t rows_ahead_;
};

}  // namespace sl::cpu::SL_ISA
