#pragma once

#include <functional>
#include <vector>

#include "core/operations.h"
#include "cpu/rows.h"

namespace sl::cpu {

// Where each thread's columns start, in units of 64, and where the last one's end. They have as
// many columns each, unless a sample shows that unfair, as when a vocabulary has its common words
// first.
std::vector<int64_t> first_words(const Rows& x, int threads);

// Takes a thread's columns, and where their rows are in the gradient. It must not throw.
using UseRange = std::function<void(Range columns, Range positions)>;

// The row-sparse gradient by kernels/sum_in_ranges.cpp. If a row has a bad index, or is too far
// from sorted and cannot be sieved, this returns false before it allocates. Throws MalformedBatch.
// Each thread calls `use`, if given, as soon as its own rows are complete.
bool try_summing_in_ranges(const WeightGradient& op, const Rows& x, const AllocateRows& allocate,
                           int threads, const UseRange& use = {});

}  // namespace sl::cpu
