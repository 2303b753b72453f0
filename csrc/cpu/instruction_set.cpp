#include "cpu/instruction_set.h"

#include <atomic>
#include <stdexcept>

#include "cpu/kernels/table.h"

namespace sl::cpu {

// clang-format off
namespace avx512 { extern const Kernels table; }
namespace avx2 { extern const Kernels table; }
namespace baseline { extern const Kernels table; }
// clang-format on

namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#ifdef SL_X86
  // Every processor with these also has BMI, F16C and POPCNT.
  if (SL_CPU_SUPPORTS("avx2") && SL_CPU_SUPPORTS("fma") && SL_CPU_SUPPORTS("bmi2")) {
    if (SL_CPU_SUPPORTS("avx512f") && SL_CPU_SUPPORTS("avx512bw") && SL_CPU_SUPPORTS("avx512dq") &&
        SL_CPU_SUPPORTS("avx512vl")) {
      sets.push_back({"avx512", &avx512::table});
    }
    sets.push_back({"avx2", &avx2::table});
  }
#endif
  sets.push_back({"baseline", &baseline::table});
  return sets;
}

const std::vector<InstructionSet>& supported() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

std::atomic<size_t> chosen{0};

}  // namespace

const Kernels& kernels() { return *supported()[chosen].kernels; }

std::string instruction_set() { return supported()[chosen].name; }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : supported()) names.emplace_back(set.name);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (size_t i = 0; i < supported().size(); ++i) {
    if (name == supported()[i].name) {
      chosen = i;
      return;
    }
  }
  throw std::invalid_argument("this processor has no instruction set named " + name);
}

}  // namespace sl::cpu
