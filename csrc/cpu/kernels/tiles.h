// A tile is the part of a dense row that a kernel holds in registers. Each kind has
//
//   Value, kSize, Sums   a vector, how many of them, and an array of them all
//   kElements            the most elements that it holds
//   spread(x)            x in every lane
//   read, write          vector number i, of a row that starts here
//
// Two of its vectors may overlap, which is faster than a mask. They then agree where they do.
#pragma once

#include "cpu/kernels/vector.h"
#include "cpu/plan.h"

namespace sl::cpu::SL_ISA {

// kVectors vectors of kWidth elements. The last one ends where the tile does.
template <class T, int kVectors, int kWidth = kLanes<T>>
class Tile {
  static constexpr bool kIsShort = kWidth < kLanes<T>;

  template <class Stored>
  SL_INLINE static auto load_one(const Stored* p) {
    if constexpr (kIsShort) {
      return load_short<kWidth>(p);
    } else {
      return load(p);
    }
  }

 public:
  using Value = decltype(load_one(static_cast<const T*>(nullptr)));
  static constexpr int kSize = kVectors;
  static constexpr int64_t kElements = int64_t{kVectors} * kWidth;
  struct Sums {
    Value v[kSize];
  };

  SL_INLINE explicit Tile(int64_t elements) : last_(elements - kWidth) {}

  SL_INLINE static Value spread(Sum<T> x) { return x - Value{}; }

  template <class Stored>
  SL_INLINE Value read(const Stored* start, int i) const {
    return load_one(start + place(i));
  }

  template <class Stored>
  SL_INLINE void write(Stored* start, int i, Value v, bool streams = false) const {
    if constexpr (kIsShort) {
      store_short<kWidth>(start + place(i), v);
    } else {
      streams ? stream(start + place(i), v) : store(start + place(i), v);
    }
  }

 private:
  SL_INLINE int64_t place(int64_t i) const {
    return kSize > 1 && i == kSize - 1 ? last_ : i * kWidth;
  }

  int64_t last_;
};

// The first lanes of one vector.
template <class T>
class MaskedTile {
 public:
  using Value = Vector<T>;
  static constexpr int kSize = 1;
  static constexpr int64_t kElements = kLanes<T>;
  struct Sums {
    Value v[kSize];
  };

  SL_INLINE explicit MaskedTile(int64_t elements)
      : lanes_(first_lanes<T>(static_cast<int>(elements))) {}

  SL_INLINE static Value spread(Sum<T> x) { return broadcast(x); }

  template <class Stored>
  SL_INLINE Value read(const Stored* start, int /*i*/) const {
    return load(start, lanes_);
  }

  template <class Stored>
  SL_INLINE void write(Stored* start, int /*i*/, Value v, bool /*streams*/ = false) const {
    store(start, v, lanes_);
  }

 private:
  FirstLanes lanes_;
};

template <class T>
struct ScalarTile {
  using Value = Sum<T>;
  static constexpr int kSize = 1;
  static constexpr int64_t kElements = 1;
  struct Sums {
    Value v[kSize];
  };

  SL_INLINE static Value spread(Value x) { return x; }
  template <class Stored>
  SL_INLINE static Value read(const Stored* start, int /*i*/) {
    return widen(*start);
  }
  template <class Stored>
  SL_INLINE static void write(Stored* start, int /*i*/, Value v, bool /*streams*/ = false) {
    *start = narrow<Stored>(v);
  }
};

template <class T>
inline constexpr int kWidestTile = widest_tile(std::is_same_v<T, float>, sizeof(Floats));

template <int kWidth, class Body>
SL_INLINE auto with_short_tile(int64_t elements, const Body& body) {
  if constexpr (kWidth > 2) {
    if (elements < kWidth) return with_short_tile<kWidth / 2>(elements, body);
  }
  if (elements == kWidth) return body(Tile<float, 1, kWidth>(elements));
  return body(Tile<float, 2, kWidth>(elements));
}

// Calls body(tile) with the smallest tile that holds `elements` >= 1 of a row of type Stored.
template <class T, int kVectors, class Stored = T, class Body>
SL_INLINE auto with_tile(int64_t elements, const Body& body) {
  if constexpr (kVectors > 1) {
    if (elements <= (kVectors - 1) * kLanes<T>)
      return with_tile<T, kVectors - 1, Stored>(elements, body);
    // Each unaligned 64-byte vector crosses a line, so a few are slower than their halves.
    if constexpr (kVectors <= 5 && kLanes<T> == 16 && std::is_same_v<Stored, float>) {
      if (elements <= kVectors * kLanes<T> - 8)
        return body(Tile<float, 2 * kVectors - 1, 8>(elements));
      if constexpr (kVectors == 3) {
        if (elements < kVectors * kLanes<T>) return body(Tile<float, 2 * kVectors, 8>(elements));
      }
    }
  } else if (elements == 1) {
    return body(ScalarTile<T>{});
  } else if (elements < kLanes<T>) {
    if constexpr (std::is_same_v<Stored, float>) {
      return with_short_tile<kLanes<T> / 2>(elements, body);
    } else {
      return body(MaskedTile<T>(elements));
    }
  }
  return body(Tile<T, kVectors>(elements));
}

// Cuts some elements into stretches of at most kVectors vectors, none much shorter than the others.
template <class T, int kVectors>
class Stretches {
 public:
  SL_INLINE explicit Stretches(Range all)
      : all_(all),
        vectors_(ceil_div(all.size(), kLanes<T>)),
        count_(ceil_div(vectors_, kVectors)) {}

  SL_INLINE int64_t count() const { return count_; }

  SL_INLINE Range operator[](int64_t i) const {
    if (count_ == 1) return all_;
    const Range own = even_part(vectors_, i, count_);
    return {all_.begin + own.begin * kLanes<T>,
            std::min(all_.begin + own.end * kLanes<T>, all_.end)};
  }

 private:
  Range all_;
  int64_t vectors_;
  int64_t count_;
};

}  // namespace sl::cpu::SL_ISA
