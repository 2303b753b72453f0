# What both the CUDA module and the emulator in the tests are built from.
set(cuda_sources
  ../bindings/cuda_module.cpp
  forward.cu
  optimizer.cu
  plan.cpp
  transpose.cu
  values_gradient.cu
  weight_gradient.cpp)
list(TRANSFORM cuda_sources PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
