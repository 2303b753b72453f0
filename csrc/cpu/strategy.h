// The ways to do a job. All that can run give the same bits, so timings may choose among them.
#pragma once

#include <array>
#include <cstdint>
#include <iterator>
#include <optional>

#include "core/element.h"

namespace sl::cpu {

enum class Operation : uint8_t {
  kForward,
  kWeightGradient,
  kSparseWeightGradient,
  kValuesGradient,
  kUpdateOfTouchedRows,
  kUpdateOfEveryRow,
};
inline constexpr const char* kOperationNames[] = {
    "forward",         "weight gradient",      "sparse weight gradient",
    "values gradient", "step on touched rows", "step on every row"};

enum class Method : uint8_t {
  kRows,        // a row of the batch at a time, with a tile of its dense row in registers
  kBlocks,      // a block of columns at a time, whose rows of the weight stay in the cache
  kRanges,      // each thread finds the sums of its own columns through a bitmap
  kBuckets,     // entries are first moved into buckets of columns
  kTransposed,  // the buckets are transposed, for the forward kernel
  kSweeps,      // several entries at a time, along the whole width, with the sums in the L1 cache
  kSieves,      // each thread sieves out the entries of its own columns, and then adds them
  kColumns,     // a block of columns at a time is transposed, straight from the sorted rows
  kRelay,       // as kBlocks, but two threads take the blocks in turns
  kTwice,       // as kRows, but a row of the weight is fetched to the L2 cache, and later to the L1
  kSlices,      // as kTwice, but threads share out the width, so each cache holds more rows
  kHashed,      // each thread sieves out its entries, and a hash table finds those of one column
  kParts,       // parts of the batch are summed apart. It has other bits, so it has no rival
};
inline constexpr const char* kMethodNames[] = {
    "rows",    "blocks", "ranges", "buckets", "transposed", "sweeps", "sieves",
    "columns", "relay",  "twice",  "slices",  "hashed",     "parts"};

inline constexpr int kMethods = std::size(kMethodNames);

// These add each entry into a dense gradient, or into a block of one.
constexpr bool scatters(Method method) {
  return method == Method::kRows || method == Method::kBlocks || method == Method::kSieves;
}

constexpr bool takes_blocks(Method method) {
  return method == Method::kBlocks || method == Method::kRelay;
}

constexpr bool fetches_twice(Method method) {
  return method == Method::kTwice || method == Method::kSlices;
}

class Methods {
 public:
  constexpr Methods& add_if(bool condition, Method method) {
    bits_ |= static_cast<unsigned>(condition) << static_cast<unsigned>(method);
    return *this;
  }
  constexpr bool has(Method method) const {
    return (bits_ >> static_cast<unsigned>(method) & 1U) != 0;
  }
  bool operator==(const Methods&) const = default;

 private:
  unsigned bits_ = 0;
};

inline constexpr int kLongestReach = 3;

struct Strategy {
  Method method = Method::kRows;
  bool is_parallel = false;
  bool streams = false;  // the output is written past the caches
  int reach = 0;         // how far ahead rows are fetched, or how large a block is

  bool operator==(const Strategy&) const = default;
};

// What may be chosen for one call.
struct Candidates {
  Strategy guess;
  Methods runnable;
  Methods plausible;  // those of them that are worth a try
  bool tries_threading = false;
  bool tries_streaming = false;
  // Of each method that has a reach, the one to try first. It means another thing to each.
  std::array<std::optional<uint8_t>, kMethods> reaches{};

  std::optional<uint8_t>& reach_of(Method method) { return reaches[static_cast<int>(method)]; }
  std::optional<uint8_t> reach_of(Method method) const { return reaches[static_cast<int>(method)]; }
};

// Calls that agree in all this share a choice. A scale is the number of bits in a size.
struct Problem {
  Operation operation;
  Type type;
  int64_t width;
  int features_scale;
  int rows_scale;
  int entries_scale;
  int threads;

  bool operator==(const Problem&) const = default;
};

}  // namespace sl::cpu
