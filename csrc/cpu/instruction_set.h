#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace sl::cpu {

// Says which the processor has, and chooses that one. Any other name leaves the baseline alone.
void allow_instruction_sets(const std::string& newest);

// The names of the sets that this build has and this processor runs, best first.
std::vector<std::string> instruction_sets();

// The set in use: the best one, until another is chosen.
std::string instruction_set();
int64_t vector_bytes();
void use_instruction_set(const std::string& name);

}  // namespace sl::cpu
