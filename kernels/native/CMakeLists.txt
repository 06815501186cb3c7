cmake_minimum_required(VERSION 3.18)
project(kimi_k3_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

# Only the file of an instruction set is compiled for it; dispatch.cc asks the CPU before calling one.
add_library(products OBJECT dispatch.cc)
set_target_properties(products PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_options(products PRIVATE -O3 -Wall -ffp-contract=off)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(products PRIVATE avx512.cc avx2.cc)
  set_source_files_properties(avx512.cc PROPERTIES COMPILE_OPTIONS "-mavx512f;-mfma")
  set_source_files_properties(avx2.cc PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(products PRIVATE neon.cc)
endif()

if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
    OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE)
  add_library(kimi_k3_cpu MODULE ffi.cc)
  set_target_properties(kimi_k3_cpu PROPERTIES SUFFIX ".so")
  target_include_directories(kimi_k3_cpu SYSTEM PRIVATE "${JAXLIB}/include")
  target_link_libraries(kimi_k3_cpu PRIVATE products)
  install(TARGETS kimi_k3_cpu LIBRARY DESTINATION kimi_k3/kernels)
endif()
