cmake_minimum_required(VERSION 3.18)
project(kimi_k3_kernels LANGUAGES CXX)

include(CheckCXXCompilerFlag)
find_package(Threads REQUIRED)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

add_library(kernels OBJECT dispatch.cc indexer.cc products.cc rounding.cc rows.cc threads.cc)
set_target_properties(kernels PROPERTIES POSITION_INDEPENDENT_CODE ON)
# The last two change no value. They let loops with a comparison or a square root be vectorised.
target_compile_options(kernels PRIVATE -O3 -Wall -ffp-contract=off -fno-trapping-math -fno-math-errno)

# Only the file of an instruction set is compiled for it; dispatch.cc asks the CPU before calling one.
function(add_instruction_set source)
  target_sources(kernels PRIVATE ${source})
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2.cc -mavx2 -mfma)
  add_instruction_set(avx512.cc -mavx512f -mfma)
  check_cxx_compiler_flag(-mavx512bf16 HAS_AVX512_BF16)
  if(HAS_AVX512_BF16)
    add_instruction_set(avx512_bf16.cc -mavx512bw -mavx512bf16 -mfma)
    target_compile_definitions(kernels PRIVATE K3_AVX512_BF16)
  endif()
  check_cxx_compiler_flag(-mamx-bf16 HAS_AMX)
  if(HAS_AMX AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    add_instruction_set(amx.cc -mavx512bw -mamx-tile -mamx-bf16 -mfma)
    target_compile_definitions(kernels PRIVATE K3_AMX)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon.cc)
endif()

if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
    OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE)
  add_library(kimi_k3_cpu MODULE direct.cc ffi.cc)
  set_target_properties(kimi_k3_cpu PROPERTIES SUFFIX ".so")
  target_include_directories(kimi_k3_cpu SYSTEM PRIVATE "${JAXLIB}/include")
  target_link_libraries(kimi_k3_cpu PRIVATE kernels Threads::Threads)
  install(TARGETS kimi_k3_cpu LIBRARY DESTINATION kimi_k3/kernels)
endif()
