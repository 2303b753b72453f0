// The arithmetic of cpu/history.h, on a vector of entries at a time. Each operation is rounded as
// it would be alone, so every instruction set gives the same bits.
#include <algorithm>
#include <cmath>

#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/vector.h"

namespace sl::cpu::SL_ISA {
namespace {

constexpr int64_t kStep = kLanes<double>;

SL_INLINE Doubles unless_tiny(Doubles x) {
  return if_greater(broadcast(kTinyDrift), greatest(x, Doubles{} - x), Doubles{}, x);
}

// Leaves the new term's e in eps[0], and its weight in pull[0].
void decay_and_find_terms(const MovingDrifts& all, const Adam<double>& rule) {
  for (int64_t i = 0; i < all.count; i += kStep) {
    const auto decay = [i](double* numbers, double keep) SL_ALWAYS_INLINE {
      const Doubles decayed = unless_tiny(load(numbers + i) * keep);
      store(numbers + i, decayed);
      return decayed;
    };
    decay(all.weight, rule.shrink);
    const Doubles first = decay(all.first, rule.first_keep);
    const Doubles root = square_root(decay(all.second, rule.second_keep));
    const Doubles eps = rule.eps / root;
    store(all.eps[0] + i, eps);
    store(all.pull[0] + i, rule.rate * first / (root * square_root(eps)));
  }
}

// Sets the two terms, still in log(e), and returns about their largest relative error.
SL_INLINE Doubles fit(const MovingDrifts& all, int64_t i, const Doubles (&moments)[5]) {
  const auto& [total, first, second, third, fourth] = moments;
  const Doubles mean = first / total;
  const Doubles square = mean * mean;
  // A variance this small is rounding, and changes nothing.
  const Doubles variance = greatest(second / total - square, broadcast(1e-10));
  const Doubles central3 = third / total - 3.0 * mean * second / total + 2.0 * mean * square;
  const Doubles central4 =
      (fourth - 4.0 * mean * third + 6.0 * square * second) / total - 3.0 * square * square;

  const Doubles middle = central3 / (2.0 * variance);
  const Doubles spread = square_root(variance + middle * middle);
  const Doubles tilt = middle / spread;
  const Doubles zero{};
  for (const int point : {0, 1}) {
    const double side = point == 0 ? -1 : 1;
    const Doubles place = load(all.origin + i) + mean + middle + side * spread;
    store(all.eps[point] + i, if_equal(total, zero, zero, place));
    store(all.pull[point] + i, if_equal(total, zero, zero, total * (1.0 - side * tilt) / 2.0));
  }

  // sqrt(e) / (x + e) is a sech(u / 2) in u = log(e), whose fourth derivative is at most 5/16 of
  // it.
  const Doubles residual = central4 - central3 * central3 / variance - variance * variance;
  return if_equal(total, zero, zero, residual * (5.0 / 16) / 24.0);
}

}  // namespace

// Takes the entries through one more step, and says how far each is from exact in `errors`.
void advance_drifts(const MovingDrifts& given, const Adam<double>& rule) {
  const MovingDrifts all = given;
  decay_and_find_terms(all, rule);
  for (int64_t i = 0; i < all.count; ++i) all.eps[0][i] = std::log(all.eps[0][i]);
  for (int64_t i = 0; i < all.count; i += kStep) {
    const Doubles position = load(all.eps[0] + i) - load(all.origin + i);
    Doubles term = load(all.pull[0] + i);
    Doubles moments[5];
    for (int power = 0; power < 5; ++power, term *= position) {
      moments[power] = load(all.moments[power] + i) * rule.shrink + term;
      store(all.moments[power] + i, moments[power]);
    }
    store(all.errors + i, fit(all, i, moments));
  }
  for (const int point : {0, 1}) {
    double* const eps = all.eps[point];
    for (int64_t i = 0; i < all.count; ++i) eps[i] = std::exp(eps[i]);
    for (int64_t i = 0; i < all.count; i += kStep)
      store(all.pull[point] + i, load(all.pull[point] + i) * square_root(load(eps + i)));
  }
}

// Multiplies each entry's numbers by these, but for eps[1], which leaves whole vectors.
void scale_drifts(Drift<double>* drifts, int64_t count, const Drift<double>& factors) {
  constexpr int64_t kScaled = 8;
  static_assert(sizeof factors == (kScaled + 1) * sizeof(double));
  const Drift<double> own = factors;
  const auto* by = reinterpret_cast<const double*>(&own);
  for (int64_t i = 0; i < count; ++i) {
    auto* numbers = reinterpret_cast<double*>(drifts + i);
    for (int64_t at = 0; at < kScaled; at += kStep)
      store(numbers + at, unless_tiny(load(numbers + at) * load(by + at)));
  }
}

}  // namespace sl::cpu::SL_ISA
