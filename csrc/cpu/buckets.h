#pragma once

#include <algorithm>
#include <cstddef>

#include "cpu/base/parallel.h"
#include "cpu/kernels/table.h"

namespace sl::cpu {

// A counting sort by slot, which keeps a column's entries in their stored order. It writes where
// each column ends among the entries of all buckets.
void transpose_bucket(const Bucket& bucket, int32_t* ends, int32_t* rows, void* values);

// A batch's entries, grouped by the high bits of their columns and otherwise in stored order.
// Work by column then takes a bucket at a time: it fits a core's cache, and no other thread writes
// to its columns. Time and memory follow the entries, however many features there are.
class Buckets {
 public:
  // There are about `least` buckets, or more. Throws MalformedBatch.
  Buckets(const Rows& x, int threads, int64_t least = 1);

  // The number of distinct columns: in all, and in the bucket that has most, of a part or of all.
  int64_t distinct() const { return distinct_before_[count_]; }
  int64_t most_distinct(int64_t part) const;
  int64_t most_distinct() const {
    int64_t most = 1;
    for (int part = 0; part < threads_; ++part) most = std::max(most, most_distinct(part));
    return most;
  }

  // Calls body(bucket, part), which must not throw. A part is one thread's run of buckets.
  template <class Body>
  void for_each(const Body& body) const {
    parallel_for(threads_, threads_, [&](int64_t part) {
      const Range own = buckets_of_part(part);
      for (int64_t number = own.begin; number < own.end; ++number) body(at(number), part);
    });
  }

  // For work that does not follow the number of entries. It calls body(bucket, thread).
  template <class Body>
  void for_each_as_threads_come_free(const Body& body) const {
    std::atomic<int64_t> next{0};
    parallel_for(threads_, threads_, [&](int64_t thread) {
      for (int64_t number = next++; number < count_; number = next++) body(at(number), thread);
    });
  }
  int parts() const { return threads_; }

  // The last bucket's may run past the features.
  Range columns_of(const Bucket& bucket) const {
    return {bucket.number << shift_, (bucket.number + 1) << shift_};
  }

 private:
  void distribute(const Rows& x);
  void find_columns();
  Bucket at(int64_t number) const;
  Range buckets_of_part(int64_t part) const;

  int threads_;
  Type type_;
  int shift_;
  int64_t count_;
  Scratch<int32_t> entries_before_;
  Scratch<int32_t> distinct_before_;
  Scratch<std::byte> entries_;
  Scratch<int32_t> slots_;
  Scratch<int32_t> columns_;
};

// Room for the transposes of a batch's buckets, of which each thread has one in hand.
class Transposes {
 public:
  Transposes(int64_t entries, const Matrix& upstream, const Buckets& buckets,
             const Context& context);

  void take(const Bucket& bucket, int64_t thread) const;

  // Writes the gradient of the columns at some positions of the thread's bucket, to the rows of
  // `out` that `places` lists, or else to its first.
  void multiply(int64_t thread, Range positions, double alpha, const Matrix& out,
                const int32_t* places = nullptr) const;

 private:
  Matrix upstream_;
  int64_t prefetch_distance_;
  PerThread<int32_t> offsets_;
  PerThread<int32_t> ends_;
  Scratch<int32_t> rows_;
  Scratch<std::byte> values_;
};

}  // namespace sl::cpu
