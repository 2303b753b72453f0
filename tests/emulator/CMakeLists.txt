# The shipped CUDA sources, compiled as C++ against the emulator.
cmake_minimum_required(VERSION 3.25.2)
project(emulator LANGUAGES CXX)

set(csrc ${PROJECT_SOURCE_DIR}/../../csrc)
set(CMAKE_BUILD_TYPE Emulator) # none of Release's flags, which compile slowly
add_compile_options(-O1)
include(${csrc}/settings.cmake)
include(${csrc}/cuda/sources.cmake)
include_directories(BEFORE ${PROJECT_SOURCE_DIR})

set(simt fiber.cpp queue.cpp simt.cpp ${csrc}/cuda/plan.cpp)
list(REMOVE_ITEM cuda_sources ${csrc}/cuda/plan.cpp)
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
set_source_files_properties(simt.cpp PROPERTIES COMPILE_OPTIONS -O2)

pybind11_add_module(_cuda NO_EXTRAS ${cuda_sources} ${simt} platform.cpp)
pybind11_add_module(_plans NO_EXTRAS plans.cpp ${csrc}/cuda/plan.cpp)
pybind11_add_module(_cpu_plans NO_EXTRAS cpu_plans.cpp ${csrc}/cpu/contest.cpp ${csrc}/cpu/plan.cpp
                    ${csrc}/cpu/sharing.cpp)

add_executable(faulty_kernels faulty_kernels.cpp ${simt})
target_compile_options(faulty_kernels PRIVATE -fsanitize=address,undefined -fno-sanitize-recover=all)
target_link_options(faulty_kernels PRIVATE -fsanitize=address,undefined)
