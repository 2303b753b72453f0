// No sorting: columns are marked in a bitmap, and a column's slot is the number of marks before it.
#include "cpu/touched_columns.h"

#include <algorithm>
#include <utility>

#include "core/arithmetic.h"
#include "cpu/kernels/table.h"
#include "cpu/parallel.h"

namespace sl::cpu {
namespace {

constexpr int kWordShift = 6;
constexpr int32_t kWordBits = 1 << kWordShift;

// Parts of the entries mark bitmaps of their own, which are then merged into the first.
Scratch<uint64_t> mark(const int32_t* keys, int64_t nnz, int64_t words, int threads) {
  const int64_t parts = std::clamp<int64_t>(nnz / std::max<int64_t>(words, 1), 1, threads);
  Scratch<uint64_t> bitmaps(parts * words);
  parallel_for(parts, threads, [&](int64_t part) {
    uint64_t* bitmap = bitmaps.data() + part * words;
    std::fill_n(bitmap, words, 0);
    const Range entries = even_part(nnz, part, parts);
    for (int64_t k = entries.begin; k < entries.end; ++k) {
      bitmap[keys[k] >> kWordShift] |= uint64_t{1} << (keys[k] & (kWordBits - 1));
    }
  });
  for (int64_t part = 1; part < parts; ++part) {
    for (int64_t word = 0; word < words; ++word) bitmaps[word] |= bitmaps[part * words + word];
  }
  return bitmaps;
}

// Finds the distinct keys with a bitmap of `words` words, and turns each key into its slot.
TouchedColumns rank_in_bitmap(Scratch<int32_t> keys, int64_t nnz, int64_t words, int threads) {
  const Scratch<uint64_t> bitmap = mark(keys.data(), nnz, words, threads);
  const Scratch<int32_t> before(words);
  const int64_t count = kernels().count_members(bitmap.data(), words, before.data());
  Scratch<int32_t> distinct(count);
  const RankedBits set{bitmap.data(), before.data()};
  parallel_for(threads, threads, [&](int64_t part) {
    kernels().rank(set, keys.data(), even_part(nnz, part, threads));
    kernels().list_members(set, even_part(words, part, threads), distinct.data());
  });
  return {count, std::move(distinct), std::move(keys)};
}

// Every key is in [0, size).
// NOLINTNEXTLINE(misc-no-recursion): at most five deep, as each call takes six bits off the keys
TouchedColumns rank_keys(Scratch<int32_t> keys, int64_t nnz, int64_t size, int threads) {
  constexpr int64_t kMostWordsPerEntry = 4;
  const int64_t words = ceil_div(size, kWordBits);
  if (words <= kMostWordsPerEntry * nnz + kWordBits) {
    return rank_in_bitmap(std::move(keys), nnz, words, threads);
  }
  // The bitmap would be mostly empty words. Find the others, the same way, and keep only those.
  Scratch<int32_t> word_of_key(nnz);
  for (int64_t k = 0; k < nnz; ++k) word_of_key[k] = keys[k] >> kWordShift;
  const TouchedColumns kept = rank_keys(std::move(word_of_key), nnz, words, threads);
  const auto in_word = [](int32_t word, int32_t key) {
    return word << kWordShift | (key & (kWordBits - 1));
  };
  for (int64_t k = 0; k < nnz; ++k) keys[k] = in_word(kept.slots[k], keys[k]);
  TouchedColumns touched = rank_in_bitmap(std::move(keys), nnz, kept.count, threads);
  for (int64_t slot = 0; slot < touched.count; ++slot) {
    int32_t& key = touched.columns[slot];
    key = in_word(kept.columns[key >> kWordShift], key);
  }
  return touched;
}

}  // namespace

TouchedColumns touched_columns(const Rows& x, int threads) {
  Scratch<int32_t> columns(x.nnz());
  threads = threads_for(x.nnz(), threads);
  const auto copy = [&](int64_t part) {
    const Range entries = even_part(x.nnz(), part, threads);
    std::byte* first = x.indices.as<std::byte>() + entries.begin * size_of(x.indices.type);
    return kernels().copy_indices({first, x.indices.type, entries.size()}, x.features,
                                  columns.data() + entries.begin);
  };
  if (!parallel_all(threads, threads, copy)) throw MalformedBatch();
  return rank_keys(std::move(columns), x.nnz(), x.features, threads);
}

}  // namespace sl::cpu
