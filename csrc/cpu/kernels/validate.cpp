// Branch-free loops, which the compiler vectorises. What is copied is checked in the copy, because
// the source may change meanwhile.
#include <type_traits>

#include "cpu/kernels/entry_points.h"

namespace sl::cpu::SL_ISA {
namespace {

// Returns whether every number fitted.
bool copy_as_int32(const Array& source, int32_t* copy) {
  return with_index_type(source.type, [&]<class Index>(Index) {
    const auto* numbers = source.as<Index>();
    Index lost_bits = 0;
    for (int64_t i = 0, size = source.size; i < size; ++i) {
      const Index number = numbers[i];
      copy[i] = static_cast<int32_t>(number);
      lost_bits |= number ^ static_cast<int32_t>(number);
    }
    return lost_bits == 0;
  });
}

}  // namespace

// Returns whether the offsets ascend from 0 to nnz.
bool copy_offsets(const Array& offsets, int64_t nnz, int32_t* copy) {
  if (!copy_as_int32(offsets, copy)) return false;
  int descents = 0;
  for (int64_t i = 1; i < offsets.size; ++i) descents |= static_cast<int>(copy[i] < copy[i - 1]);
  return descents == 0 && copy[0] == 0 && copy[offsets.size - 1] == nnz;
}

// Whether they are 0, 1, 2 and so on.
bool is_counting(const int32_t* numbers, int64_t count) {
  int32_t differences = 0;
  for (int32_t i = 0; i < count; ++i) differences |= numbers[i] ^ i;
  return differences == 0;
}

bool indices_in_range(const Array& indices, Range entries, int64_t features) {
  return with_index_type(indices.type, [&]<class Index>(Index) {
    using Unsigned = std::make_unsigned_t<Index>;
    const auto* columns = indices.as<Unsigned>();
    Unsigned faults = 0;
    for (int64_t k = entries.begin; k < entries.end; ++k) {
      faults |= static_cast<Unsigned>(columns[k] >= static_cast<Unsigned>(features));
    }
    return faults == 0;
  });
}

}  // namespace sl::cpu::SL_ISA
