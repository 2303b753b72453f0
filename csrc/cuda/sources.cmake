# What both the CUDA module and the emulator in the tests are built from.
file(GLOB cuda_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cpp ${CMAKE_CURRENT_LIST_DIR}/*.cu)
list(FILTER cuda_sources EXCLUDE REGEX "/platform[.]cu$")
list(APPEND cuda_sources ${CMAKE_CURRENT_LIST_DIR}/../bindings/cuda_module.cpp)
