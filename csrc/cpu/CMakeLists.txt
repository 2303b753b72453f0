find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB sources CONFIGURE_DEPENDS *.cpp base/*.cpp ../core/optim/*.cpp)
pybind11_add_module(_cpu ../bindings/cpu_module.cpp ${sources})
target_link_libraries(_cpu PRIVATE OpenMP::OpenMP_CXX)

# Compiles the kernels once more, in namespace `name`, with the remaining arguments as flags.
# Add the oldest set first: of an inline function's copies, the linker keeps the first.
function(add_instruction_set name)
  add_library(kernels_${name} OBJECT kernels/table.cpp)
  target_compile_definitions(kernels_${name} PRIVATE SL_ISA=${name} SL_SIMD="cpu/simd/${name}.h")
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  target_link_libraries(_cpu PRIVATE kernels_${name})
  message(STATUS "sparse_linear: building CPU kernels for ${name}")
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(_cpu PRIVATE SL_X86)
  set(avx2_flags -mavx2 -mfma -mf16c -mpopcnt -mbmi -mbmi2 -mprfchw)
  add_instruction_set(avx2 ${avx2_flags})
  add_instruction_set(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()
