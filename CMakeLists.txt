# Builds the CPU kernels: a library for each instruction set, and one that picks among them.
# Without a compiler that can build them, it builds nothing, and fnn runs on XLA alone.
cmake_minimum_required(VERSION 3.22)
project(fnn LANGUAGES NONE)

option(FNN_REQUIRE_KERNELS "Fail if the kernels cannot be built" OFF)
option(FNN_STRICT "Make warnings errors" OFF)

macro(without_kernels reason)
  if(FNN_REQUIRE_KERNELS)
    message(FATAL_ERROR "The kernels cannot be built: ${reason}")
  endif()
  message(WARNING "fnn will run without its CPU kernels: ${reason}")
  return()
endmacro()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  without_kernels("they need GCC or Clang, on Linux or macOS")
endif()
enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(CMAKE_CXX_COMPILER_VERSION VERSION_LESS 9 OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  without_kernels("they need GCC or Clang, of version 9 or later")
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64)$")
  set(instruction_sets avx2 avx512)
  set(avx2_flags -mavx2 -mfma)
  set(avx512_flags -mavx512f -mfma)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  set(instruction_sets neon)
else()
  without_kernels("they are for x86-64 and 64-bit Arm")
endif()

if(NOT XLA_HEADERS)
  find_package(Python COMPONENTS Interpreter REQUIRED)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
    OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE)
  set(XLA_HEADERS "${jaxlib}/include")
endif()
if(NOT EXISTS "${XLA_HEADERS}/xla/ffi/api/ffi.h")
  without_kernels("jaxlib's headers are not in ${XLA_HEADERS}")
endif()

include_directories(kernels)
add_compile_options(-O2 -ftree-vectorize -ffp-contract=fast -fno-math-errno -Wall -Wextra)
if(FNN_STRICT)
  add_compile_options(-Werror)
endif()
find_package(Threads REQUIRED)

add_library(handlers OBJECT kernels/handlers.cc)
target_include_directories(handlers SYSTEM PRIVATE "${XLA_HEADERS}")
add_library(processor MODULE kernels/processor.cc)

foreach(name IN LISTS instruction_sets)
  add_library(${name}_kernels OBJECT
    kernels/attention.cc
    kernels/bernoulli.cc
    kernels/convolution/choice.cc
    kernels/convolution/depthwise.cc
    kernels/convolution/unfolded.cc
    kernels/convolution/winograd.cc
    kernels/normalization.cc
    kernels/pooling.cc
    kernels/product.cc
    kernels/recurrence.cc
    kernels/thin_product.cc
    kernels/threads.cc)
  target_compile_options(${name}_kernels PRIVATE ${${name}_flags})
  add_library(${name} MODULE)
  target_link_libraries(${name} PRIVATE handlers ${name}_kernels Threads::Threads)
  add_executable(check_${name} EXCLUDE_FROM_ALL tests/ops/check.cc)
  target_link_libraries(check_${name} PRIVATE ${name}_kernels Threads::Threads)
endforeach()

set_target_properties(processor ${instruction_sets} PROPERTIES PREFIX "lib" SUFFIX ".so")
install(TARGETS processor ${instruction_sets} DESTINATION fnn/ops/native)
