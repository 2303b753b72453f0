# Compiler settings for every native module, the emulator in the tests included.
option(SPARSE_LINEAR_WERROR "Treat compiler warnings as errors" OFF)
option(SPARSE_LINEAR_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(SPARSE_LINEAR_VECTOR_CLASS "Use the vectors that MSVC needs, whatever the compiler" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF) # it would mix code of different instruction sets
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# Contraction is off so that only the fused multiply-adds written in the source are fused.
if(MSVC)
  set(host_flags /fp:precise /permissive- /utf-8 /bigobj)
else()
  set(host_flags -Wall -Wextra -Wshadow -ffp-contract=off -fno-math-errno)
  if(SPARSE_LINEAR_WERROR)
    list(APPEND host_flags -Werror)
  endif()
endif()
if(CMAKE_CXX_COMPILER_ID MATCHES Clang)
  list(APPEND host_flags -Wno-pass-failed) # unrolling is a hint
endif()
if(SPARSE_LINEAR_VECTOR_CLASS OR CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
  add_compile_definitions(SL_VECTOR_CLASS)
endif()
if(SPARSE_LINEAR_SANITIZE)
  list(APPEND host_flags -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()
if(APPLE AND SPARSE_LINEAR_ZIG)
  set(CMAKE_SHARED_MODULE_CREATE_CXX_FLAGS -shared) # its linker makes no bundles
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${host_flags}>")
include_directories(${CMAKE_CURRENT_LIST_DIR})

# The package refuses a module that was built from other sources than the checkout's.
file(GLOB_RECURSE every_source CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${every_source})
execute_process(COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_LIST_DIR}/source_digest.py
  OUTPUT_VARIABLE digest OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
file(CONFIGURE OUTPUT generated/source_digest.h CONTENT "#define SL_SOURCE_DIGEST \"@digest@\"\n")
include_directories(${CMAKE_BINARY_DIR}/generated)
