file(GLOB sources CONFIGURE_DEPENDS *.cpp base/*.cpp)
pybind11_add_module(_cpu ../bindings/cpu_module.cpp ${sources})

# Compiles the kernels once more, in namespace `name`, with the remaining arguments as flags.
# Add the oldest set first: of an inline function's copies, the linker keeps the first.
function(add_instruction_set name)
  file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cpp)
  add_library(kernels_${name} OBJECT ${kernels})
  target_compile_definitions(kernels_${name} PRIVATE SL_ISA=${name} SL_SIMD="cpu/simd/${name}.h")
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  target_link_libraries(_cpu PRIVATE kernels_${name})
  message(STATUS "sparse_linear: building CPU kernels for ${name}")
endfunction()

add_instruction_set(baseline)
# The compiler knows its target better than CMake, which may be emulated or build for another.
include(CheckSourceCompiles)
check_source_compiles(CXX [[
  #if !defined(__x86_64__) && (!defined(_M_X64) || defined(_M_ARM64EC))
  #error
  #endif
  int main() {}]] is_x86)
if(is_x86)
  target_compile_definitions(_cpu PRIVATE SL_X86)
  if(MSVC)
    add_instruction_set(avx2 /arch:AVX2)
    add_instruction_set(avx512 /arch:AVX512)
  else()
    set(avx2_flags -mavx2 -mfma -mf16c -mpopcnt -mbmi -mbmi2 -mprfchw)
    add_instruction_set(avx2 ${avx2_flags})
    add_instruction_set(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  endif()
endif()
