#include "cpu/dropout_factors.h"

#include <array>

#include "cpu/base/parallel.h"
#include "cpu/base/range.h"
#include "cpu/base/system.h"

namespace sl::cpu {
namespace {

// A number of the SplitMix64 sequence, which a thread can enter at any position.
uint64_t random_bits(uint64_t seed, uint64_t position) {
  uint64_t bits = seed + position * 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

template <class T>
void fill(T* out, int64_t size, double p, uint64_t seed, int threads) {
  const auto threshold = static_cast<uint32_t>(p * 0x1p32);
  // A table, since a branch would be mispredicted.
  const std::array<T, 2> factors{T{}, narrow<T>(static_cast<Sum<T>>(1 / (1 - p)))};
  const auto factor = [&](uint64_t bits) {
    return factors[static_cast<uint32_t>(bits) >= threshold];
  };
  const int64_t draws = size / 2;  // each half of a random number decides one element
  parallel_for(threads, threads, [&](int64_t part) {
    const Range share = even_part(draws, part, threads);
    for (int64_t draw = share.begin; draw < share.end; ++draw) {
      const uint64_t bits = random_bits(seed, draw);
      out[2 * draw] = factor(bits);
      out[2 * draw + 1] = factor(bits >> 32);
    }
  });
  if (size % 2 == 1) out[size - 1] = factor(random_bits(seed, draws));
}

}  // namespace

void dropout_factors(const Array& out, double p, uint64_t seed, const Context& context) {
  const int threads = threads_for(out.size * size_of(out.type) / kCacheLine, context.threads);
  with_real_type(out.type, [&]<class T>(T) { fill(out.as<T>(), out.size, p, seed, threads); });
}

}  // namespace sl::cpu
