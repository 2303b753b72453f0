// Scalar code. These are kernels because baseline x86-64 has no instruction that counts bits.
#pragma once

#include <bit>

#include "cpu/kernels/table.h"

namespace sl::cpu::SL_ISA {

inline int64_t count_members(const uint64_t* words, int64_t size, int32_t* members_before) {
  int32_t count = 0;
  for (int64_t word = 0; word < size; ++word) {
    members_before[word] = count;
    count += std::popcount(words[word]);
  }
  return count;
}

// Writes each member in the given words to its place in ascending order.
inline void list_members(RankedBits set, Range words, int32_t* members) {
  for (int64_t word = words.begin; word < words.end; ++word) {
    int32_t* next = members + set.members_before[word];
    for (uint64_t bits = set.words[word]; bits != 0; bits &= bits - 1) {
      *next++ = static_cast<int32_t>(word * 64 + std::countr_zero(bits));
    }
  }
}

// Replaces each key by the number of smaller members of `set`.
inline void rank(RankedBits set, int32_t* keys, Range entries) {
  for (int64_t k = entries.begin; k < entries.end; ++k) {
    const int32_t word = keys[k] >> 6;
    const uint64_t smaller = set.words[word] & ((uint64_t{1} << (keys[k] & 63)) - 1);
    keys[k] = set.members_before[word] + std::popcount(smaller);
  }
}

}  // namespace sl::cpu::SL_ISA
