#include "cpu/instruction_set.h"

#include <algorithm>
#include <atomic>
#include <iterator>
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

// Oldest first. A processor that has one has those before it.
constexpr InstructionSet kCompiled[] = {
    {"baseline", &baseline::table},
#ifdef SL_X86
    {"avx2", &avx2::table},
    {"avx512", &avx512::table},
#endif
};

std::atomic<size_t> allowed{1};
std::atomic<size_t> chosen{0};

}  // namespace

const Kernels& kernels() { return *kCompiled[chosen].kernels; }

const Kernels& kernels_with_short_vectors() {
  return *kCompiled[std::min<size_t>(chosen, 1)].kernels;
}

std::string instruction_set() { return kCompiled[chosen].name; }

int64_t vector_bytes() { return kernels().vector_bytes; }

void allow_instruction_sets(const std::string& newest) {
  for (size_t i = 0; i < std::size(kCompiled); ++i) {
    if (newest != kCompiled[i].name) continue;
    allowed = i + 1;
    chosen = i;
  }
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (size_t i = allowed; i > 0; --i) names.emplace_back(kCompiled[i - 1].name);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (size_t i = 0; i < allowed; ++i) {
    if (name == kCompiled[i].name) {
      chosen = i;
      return;
    }
  }
  throw std::invalid_argument("this processor has no instruction set named " + name);
}

}  // namespace sl::cpu
