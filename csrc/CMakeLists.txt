cmake_minimum_required(VERSION 3.25.2)
project(sparse_linear LANGUAGES CXX)

include(settings.cmake)

# One build makes one module, so that a failure of nvcc cannot take the CPU's with it.
set(SPARSE_LINEAR_MODULE cpu CACHE STRING "cpu or cuda")
add_subdirectory(${SPARSE_LINEAR_MODULE})
