// Loops that carry the arithmetic of core/update.h over rows of a weight and its moments.
#pragma once

#include <algorithm>
#include <atomic>

#include "cpu/kernels/table.h"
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

template <class T>
class Elements {
 public:
  SL_INLINE explicit Elements(const Trained& trained) : trained_(trained) {}

  // Calls change(element, read) on each vector of a stretch. read(p) loads the vector that is as
  // far past p as this one is past `first`.
  template <class Change>
  SL_INLINE void change(int64_t first, int64_t count, const Change& change) const {
    int64_t i = 0;
    for (; i + kLanes<T> <= count; i += kLanes<T>) {
      visit(
          first, i, change, [](auto* p) { return load(p); }, [](auto* p, auto v) { store(p, v); });
    }
    if (count - i == 1) {
      visit(
          first, i, change, [](auto* p) { return widen(*p); },
          []<class Stored>(Stored* p, auto v) { *p = narrow<Stored>(v); });
    } else if (i < count) {
      const auto rest = static_cast<int>(count - i);
      visit(
          first, i, change,
          [&]<class Stored>(const Stored* p) { return load(p, first_lanes<Stored>(rest)); },
          [&]<class Stored>(Stored* p, auto v) { store(p, v, first_lanes<Stored>(rest)); });
    }
  }

  SL_INLINE void prefetch(int64_t row) const {
    const int64_t width = trained_.weight.width;
    const auto fetch = [&]<class Stored>(const Stored* start) {
      if (start == nullptr) return;
      prefetch_row(start, row, width, std::min<int64_t>(width * sizeof(Stored), 16 * kCacheLine));
    };
    fetch(trained_.weight.template row<T>(0));
    fetch(moment(trained_.first));
    fetch(moment(trained_.second));
  }

  // Rows between a prefetch and its use.
  SL_INLINE int64_t prefetch_distance() const {
    return std::clamp<int64_t>(2048 / trained_.weight.row_bytes(), 2, 16);
  }

 private:
  SL_INLINE static Sum<T>* moment(void* data) { return static_cast<Sum<T>*>(data); }

  template <class Change, class Read, class Write>
  SL_INLINE void visit(int64_t first, int64_t i, const Change& change, Read read,
                       Write write) const {
    const int64_t at = first + i;
    T* weight = trained_.weight.template row<T>(0) + at;
    Element<decltype(read(weight))> x{read(weight), {}, {}, {}};
    if (trained_.first != nullptr) x.first = read(moment(trained_.first) + at);
    if (trained_.second != nullptr) x.second = read(moment(trained_.second) + at);
    if (trained_.largest != nullptr) x.largest = read(moment(trained_.largest) + at);
    change(x, [&](const T* start) { return read(start + i); });
    write(weight, x.weight);
    if (trained_.first != nullptr) write(moment(trained_.first) + at, x.first);
    if (trained_.second != nullptr) write(moment(trained_.second) + at, x.second);
    if (trained_.largest != nullptr) write(moment(trained_.largest) + at, x.largest);
  }

  Trained trained_;
};

// Updates the rows at some positions of the gradient.
template <class T>
SL_FLATTEN void update_touched(const Update op, Range positions) {
  const Elements<T> elements(op.trained);
  const auto rule = op.rule.as<Sum<T>>();
  const auto* columns = op.gradient.columns.as<int64_t>();
  const int64_t width = op.trained.weight.width;
  const int64_t ahead = elements.prefetch_distance();
  for (int64_t k = positions.begin; k < positions.end; ++k) {
    if (k + ahead < positions.end) elements.prefetch(columns[k + ahead]);
    const int64_t row = read_once(columns[k]);
    if (!in_range(row, op.trained.weight.rows)) continue;
    elements.change(row * width, width, [&](auto& x, auto read) {
      step(x, read(op.gradient.rows.row<T>(k)), rule, op.trained, SquareRoot{});
    });
  }
}

// Updates every element of some rows. Their gradient is made dense a chunk at a time, in the L1
// cache, so that vectors run across the ends of narrow rows.
template <class T>
SL_FLATTEN void update_every(const Update op, Range rows) {
  constexpr int64_t kChunk = 1024;
  const Elements<T> elements(op.trained);
  const auto rule = op.rule.as<Sum<T>>();
  const auto* columns = op.gradient.columns.as<int64_t>();
  const int64_t touched = op.gradient.columns.size;
  const int64_t width = op.trained.weight.width;
  int64_t k = std::lower_bound(columns, columns + touched, rows.begin) - columns;
  for (int64_t first = rows.begin * width; first < rows.end * width; first += kChunk) {
    const int64_t count = std::min(kChunk, rows.end * width - first);
    T dense[kChunk] = {};
    for (; k < touched; ++k) {
      const int64_t row = read_once(columns[k]);
      if (!in_range(row, rows.end)) break;
      const int64_t start = row * width - first;
      const T* source = op.gradient.rows.row<T>(k);
      if (width == 1 && in_range(start, count)) {
        dense[start] = *source;
        continue;
      }
      const int64_t end = std::min(start + width, count);
      for (int64_t i = std::max<int64_t>(start, 0); i < end; ++i) dense[i] = source[i - start];
      if (start + width > count) break;
    }
    elements.change(first, count, [&](auto& x, auto read) {
      step(x, read(dense), rule, op.trained, SquareRoot{});
    });
  }
}

// `part` is of the weight's rows if the update is of every row, and otherwise of the gradient's.
inline void update(const Update& op, Range part) {
  with_real_type(op.trained.weight.type, [&]<class T>(T) {
    return op.every_row ? update_every<T>(op, part) : update_touched<T>(op, part);
  });
}

// Rows are claimed a chunk at a time, by swapping their stamps, so that each drifts on one thread
// only and can be prefetched.
template <class T>
SL_FLATTEN void catch_up_typed(const CatchUp op, Range entries) {
  constexpr int64_t kChunk = 1024;
  constexpr int64_t kStampsAhead = 32;
  const Elements<T> elements(op.trained);
  const int64_t width = op.trained.weight.width;
  const int64_t ahead = elements.prefetch_distance();
  const auto row_at = [&](int64_t k) -> int64_t {
    if (op.indices.data == nullptr) return k;
    return with_index_type(op.indices.type, [&]<class Index>(Index) -> int64_t {
      return read_once(op.indices.as<Index>()[k]);
    });
  };
  for (int64_t k = entries.begin; k < entries.end;) {
    int64_t rows[kChunk];
    int32_t stamps[kChunk];
    int64_t count = 0;
    for (; k < entries.end && count < kChunk; ++k) {
      if (k + kStampsAhead < entries.end)
        prefetch(row_address(op.stamps, row_at(k + kStampsAhead), 1));
      const int64_t row = row_at(k);
      if (!in_range(row, op.trained.weight.rows)) continue;
      const std::atomic_ref<int32_t> stamp(op.stamps[row]);
      if (stamp.load(std::memory_order_relaxed) == op.mark) continue;
      rows[count] = row;
      stamps[count] = stamp.exchange(op.mark, std::memory_order_relaxed);
      count += static_cast<int64_t>(in_range(stamps[count], op.steps));
    }
    for (int64_t i = 0; i < count; ++i) {
      if (i + ahead < count) elements.prefetch(rows[i + ahead]);
      const auto by = op.drifts[stamps[i]].template as<Sum<T>>();
      elements.change(rows[i] * width, width,
                      [&](auto& x, auto /*read*/) { drift(x, by, op.trained, SquareRoot{}); });
    }
  }
}

inline void catch_up(const CatchUp& op, Range entries) {
  return op.trained.weight.type == Type::kFloat32 ? catch_up_typed<float>(op, entries)
                                                  : catch_up_typed<double>(op, entries);
}

}  // namespace sl::cpu::SL_ISA
