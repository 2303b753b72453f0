// Both loops of an optimizer's step, for CPU parameters whose slots are still current. It decides
// nothing, and leaves to sparse_linear/optim/_optimizer.py whatever needs a decision or an error.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <span>
#include <vector>

#include "bindings/cpu_call.h"
#include "bindings/forms.h"
#include "bindings/operations.h"
#include "cpu/whole_steps.h"

namespace sl::bindings {

class RepeatedStep {
 public:
  RepeatedStep(handle states, handle slots, handle factored_type)
      : states_(states), slots_(slots), factored_type_(factored_type) {}

  // Returns whether the step of each of the group's parameters is now ready.
  bool check_group(handle group, handle settings, handle rules) {
    const tuple parameters = object(group[names_.params]);
    // NOLINTNEXTLINE(*-use-ranges): a tuple is not a range
    return std::all_of(parameters.begin(), parameters.end(), [&](handle parameter) {
      if (!dlpack::is_ordinary(parameter)) return false;
      const object gradient = getattr(parameter, names_.grad);
      return gradient.is_none() || check(parameter, gradient, settings, rules);
    });
  }

  // A parameter or a counter that comes twice must be counted before its second rule is chosen.
  bool are_distinct() const {
    std::vector<const void*> all;
    all.reserve(2 * steps_.size());
    for (const cpu::WholeStep& step : steps_) {
      if (step.counter != nullptr) all.push_back(step.counter);
    }
    for (const handle parameter : parameters_) all.push_back(parameter.ptr());
    std::ranges::sort(all);
    return std::ranges::adjacent_find(all) == all.end();
  }

  // Neighbours with factored gradients share the threads.
  void take(handle increment_version) {
    increment_version(parameters_);
    call_.run([&](const auto& context) {
      for (auto first = steps_.begin(), end = first; first != steps_.end(); first = end) {
        ++end;
        while (first->op.has_factors() && end != steps_.end() && end->op.has_factors()) ++end;
        cpu::take_steps({first, end}, context);
      }
    });
  }

 private:
  using object = pybind11::object;

  // The fields of a Repeat, in sparse_linear/optim/_updaters.py.
  enum Field : uint8_t {
    kSettings,
    kFingerprint,
    kForm,
    kTakesDense,
    kIsLazy,
    kIsRowwise,
    kHasCounter
  };

  struct Names {
    handle params = interned("params");
    handle grad = interned("grad");
    handle updater = interned("updater");
    handle repeat = interned("repeat");
    handle keys = interned("keys");
    handle need_count = interned("need_count");
    handle has_drift = interned("has_drift");
    handle terms = interned("terms");
    handle for_step = interned("for_repeated_step");
  };

  static const Names& names() {
    static const Names all;
    return all;
  }

  // As `get`, which gives None for a table that is no dict too.
  static object item_of(handle table, handle key) {
    PyObject* const item =
        PyDict_Check(table.ptr()) ? PyDict_GetItemWithError(table.ptr(), key.ptr()) : nullptr;
    if (item == nullptr && PyErr_Occurred() != nullptr) throw pybind11::error_already_set();
    return pybind11::reinterpret_borrow<object>(item != nullptr ? item : Py_None);
  }

  static bool have_one_form(const dlpack::Tensor& a, const dlpack::Tensor& b) {
    return a.device == b.device && a.type_code == b.type_code && a.type_bits == b.type_bits &&
           std::ranges::equal(std::span(a.shape, a.dimensions), std::span(b.shape, b.dimensions));
  }

  bool check(handle parameter, handle gradient, handle settings, handle rules) {
    const object slot =
        item_of(slots_, pybind11::int_(reinterpret_cast<uintptr_t>(parameter.ptr())));
    const object offer =
        slot.is_none() ? slot : getattr(getattr(slot, names_.updater), names_.repeat);
    if (offer.is_none()) return false;
    const tuple repeat = offer;
    if (!settings.equal(repeat[kSettings])) return false;
    const object state = item_of(states_, parameter);
    const tuple keys = getattr(settings, names_.keys);
    const auto kept = [&](size_t i) { return item_of(state, keys[i]); };
    const tuple held = pybind11::make_tuple(parameter, kept(0), kept(1), kept(2), kept(3));
    if (!fingerprint(held).equal(repeat[kFingerprint])) return false;
    const object given = as_argument(gradient, parameter, repeat);
    if (given.is_none()) return false;

    const bool is_dense = dlpack::is_ordinary(gradient);
    const bool is_lazy = !is_dense && repeat[kIsLazy].cast<bool>();
    float* const counter = repeat[kHasCounter].cast<bool>() ? read_counter(held[4]) : nullptr;
    const bool needs_count = getattr(rules, names_.need_count).cast<bool>();
    if (needs_count && (counter == nullptr || !is_a_count(*counter))) return false;
    const int64_t taken = needs_count ? static_cast<int64_t>(*counter) : 1;
    const object rule = rules[pybind11::make_tuple(taken + 1, is_lazy, repeat[kIsRowwise])];
    const bool every_row = !is_dense && !is_lazy && getattr(rule, names_.has_drift)().cast<bool>();
    const Update op = read_step(call_.read, held, given, rule, every_row, counter, false, {});
    steps_.push_back({op, counter, nullptr});
    parameters_.append(parameter);
    alive_.insert(alive_.end(), {held, given});
    return true;
  }

  // The gradient as `update` takes it, or else None.
  object as_argument(handle gradient, handle parameter, const tuple& repeat) const {
    if (pybind11::type::handle_of(gradient).is(factored_type_))
      return getattr(getattr(gradient, names_.terms), names_.for_step)(repeat[kForm]);
    const bool may_fit = dlpack::is_ordinary(gradient) && repeat[kTakesDense].cast<bool>();
    const auto view = may_fit ? dlpack::try_borrow(gradient) : std::nullopt;
    if (!view || !have_one_form(*view, dlpack::borrow(parameter))) return pybind11::none();
    return pybind11::make_tuple(pybind11::none(), gradient);
  }

  const Names& names_ = names();
  handle states_;
  handle slots_;
  handle factored_type_;
  CpuCall call_;
  std::vector<cpu::WholeStep> steps_;
  pybind11::list parameters_;  // those that have a step
  std::vector<object> alive_;  // whatever the steps point into
};

// `checked(group)` gives its Settings and Rules. Returns false, having changed nothing, unless it
// has taken the step.
inline bool repeat_step(handle groups, handle checked, handle states, handle slots,
                        handle factored_type, handle increment_version) {
  RepeatedStep step(states, slots, factored_type);
  for (const handle group : groups) {
    const tuple decided = checked(group);
    if (!step.check_group(group, decided[0], decided[1])) return false;
  }
  if (!step.are_distinct()) return false;
  step.take(increment_version);
  return true;
}

}  // namespace sl::bindings
