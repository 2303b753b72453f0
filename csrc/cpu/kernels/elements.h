// Moving a weight and its moments in and out of vectors together.
#pragma once

#include <algorithm>

#include "core/operations.h"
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

// Ways to move a row's elements: as whole vectors, as the first lanes of one, or singly.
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

// Where the work will be soon.
struct Later {
  int64_t element;
  uintptr_t gradient = 0;
};

// A weight and its moments. Rows of one element are compiled apart: loops would dwarf their work.
template <class T, bool kOneWide = false>
class Elements {
 public:
  SL_INLINE explicit Elements(const WeightAndMoments& tensors) : trained_(tensors) {}

  SL_INLINE int64_t width() const { return kOneWide ? 1 : trained_.weight.width; }

  // Calls change(element, read) on each vector of a stretch. read(p) loads the vector that is as
  // far past p as this one is past `first`. Meanwhile it fetches as long a stretch from `later`, a
  // line at a time: fetching it all at once would leave memory idle during the arithmetic.
  template <class Change>
  SL_INLINE void change(int64_t first, int64_t count, const Later& later,
                        const Change& change) const {
    const auto changed = [&](int64_t i, auto way) {
      auto x = read(first + i, way);
      change(x, [&](const T* start) { return way.read(start + i); });
      return x;
    };
    fetch(later, 0);
    if (count == 1) return write(first, changed(0, Single{}), Single{});
    if (count < kLanes<T>) {
      fetch(later, count - 1);
      const Partial way{static_cast<int>(count)};
      return write(first, changed(0, way), way);
    }
    // The last vector may overlap the one before, so both are read before either is written.
    const int64_t last = count - kLanes<T>;
    int64_t i = 0;
    for (; i + kLanes<T> < last; i += kLanes<T>) {
      if ((i + kLanes<T>) % kInALine == 0) fetch(later, i + kLanes<T>);
      write(first + i, changed(i, Whole{}), Whole{});
    }
    if (count > kInALine) fetch(later, last);
    if (count % kInALine != 0) fetch(later, count - 1);
    const auto at_end = changed(last, Whole{});
    if (i < last) write(first + i, changed(i, Whole{}), Whole{});
    write(first + last, at_end, Whole{});
  }

  // Rows between a prefetch and its use.
  SL_INLINE int64_t prefetch_distance() const {
    constexpr int64_t kBytesInFlight = 4096;
    return std::clamp<int64_t>(kBytesInFlight / trained_.weight.row_bytes(), 1, 128);
  }

 private:
  static constexpr int64_t kInALine = kCacheLine / sizeof(Sum<T>);

  SL_INLINE void fetch(const Later& later, int64_t offset) const {
    const auto from = [&]<class Stored>(const Stored* start) {
      if (start != nullptr) prefetch(row_address(start, later.element + offset, 1));
    };
    from(weight());
    from(moment(trained_.first));
    from(moment(trained_.second));
    if (later.gradient != 0) prefetch(later.gradient + offset * sizeof(T));
  }

  SL_INLINE T* weight() const { return static_cast<T*>(trained_.weight.data); }
  SL_INLINE static Sum<T>* moment(void* data) { return static_cast<Sum<T>*>(data); }

  template <class Way>
  SL_INLINE auto read(int64_t at, Way way) const {
    Element<decltype(way.read(weight()))> x{way.read(weight() + at), {}, {}, {}};
    if (trained_.first != nullptr) x.first = way.read(moment(trained_.first) + at);
    if (trained_.second != nullptr) x.second = way.read(moment(trained_.second) + at);
    if (trained_.largest != nullptr) x.largest = way.read(moment(trained_.largest) + at);
    return x;
  }

  template <class Value, class Way>
  SL_INLINE void write(int64_t at, const Element<Value>& x, Way way) const {
    way.write(weight() + at, x.weight);
    if (trained_.first != nullptr) way.write(moment(trained_.first) + at, x.first);
    if (trained_.second != nullptr) way.write(moment(trained_.second) + at, x.second);
    if (trained_.largest != nullptr) way.write(moment(trained_.largest) + at, x.largest);
  }

  WeightAndMoments trained_;
};

}  // namespace sl::cpu::SL_ISA
