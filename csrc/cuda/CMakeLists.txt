include(architectures.cmake)
include(sources.cmake)

set(CMAKE_CUDA_ARCHITECTURES ${architectures})
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "nvcc is ${CMAKE_CUDA_COMPILER_VERSION}, but 12 or later is needed")
endif()

pybind11_add_module(_cuda ${cuda_sources} platform.cu)
list(JOIN architectures " " names)
target_compile_definitions(_cuda PRIVATE SL_CUDA_ARCHITECTURES="${names}")

# As on the CPU, only the multiply-adds written in the source are fused.
set(device_flags --fmad=false)
if(NOT MSVC)
  list(APPEND device_flags -Xcompiler=-Wall,-Wextra)
  # PyTorch has loaded another CUDA runtime, whose symbols must not mix with ours.
  target_link_options(_cuda PRIVATE "LINKER:--exclude-libs,ALL")
endif()
if(SPARSE_LINEAR_WERROR)
  list(APPEND device_flags -Werror=all-warnings -Xcompiler=-Werror)
  # CUB chooses its own registers, so platform.cu is left out.
  set_source_files_properties(${cuda_sources} PROPERTIES COMPILE_OPTIONS
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,-Werror>")
endif()
target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${device_flags}>")
