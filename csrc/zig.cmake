# A toolchain file for the C++ compiler in the ziglang package. The variable ZIG gives its program,
# and ZIG_TARGET another system to build for, such as x86_64-windows-gnu or aarch64-macos.
set(CMAKE_CXX_COMPILER "$ENV{ZIG}" c++)
# By default it builds for this processor alone, and with debugging information.
set(CMAKE_CXX_FLAGS_INIT "-mcpu=baseline -g0")
set(SPARSE_LINEAR_ZIG ON)
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF) # its linker cannot list them

if("$ENV{ZIG_TARGET}" MATCHES "^([^-]+)-(windows|macos)")
  set(CMAKE_SYSTEM_PROCESSOR ${CMAKE_MATCH_1})
  string(REPLACE windows Windows system ${CMAKE_MATCH_2})
  string(REPLACE macos Darwin CMAKE_SYSTEM_NAME ${system})
  string(APPEND CMAKE_CXX_FLAGS_INIT " --target=$ENV{ZIG_TARGET}")
  set(CMAKE_STRIP "" CACHE FILEPATH "") # the one here cannot read the files of another system
endif()
