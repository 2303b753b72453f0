cmake_minimum_required(VERSION 3.25.2)
set(CMAKE_BUILD_TYPE Release CACHE STRING "") # before project(), which chooses Debug under MSVC
project(sparse_linear LANGUAGES CXX)

include(settings.cmake)

# One build makes one module, so that a failure of nvcc cannot take the CPU's with it.
set(SPARSE_LINEAR_MODULE cpu CACHE STRING "cpu or cuda")
add_subdirectory(${SPARSE_LINEAR_MODULE})
