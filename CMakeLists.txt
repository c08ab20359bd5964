cmake_minimum_required(VERSION 3.20)
project(pycompile LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "pycompile runs only on Linux (on Windows, use WSL)")
endif()

set(CMAKE_CXX_STANDARD 20)
find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB extension_sources CONFIGURE_DEPENDS csrc/python/*.cpp csrc/runtime/*.cpp)
pybind11_add_module(_C NO_EXTRAS ${extension_sources})
target_compile_options(_C PRIVATE -Wall)
target_link_libraries(_C PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)
install(TARGETS _C DESTINATION pycompile)

# The templates for products, once for each instruction set. `pycompile.runtime.cpu.isa` picks among them.
file(GLOB_RECURSE template_sources CONFIGURE_DEPENDS csrc/templates/*.cpp)
function(add_templates name vector_bytes)
  add_library(templates_${name} MODULE ${template_sources})
  set_target_properties(templates_${name} PROPERTIES PREFIX "" SUFFIX ".so" CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(templates_${name} PRIVATE VECTOR_BYTES=${vector_bytes})
  target_compile_options(templates_${name} PRIVATE -O2 -Wall -Wno-psabi -ffp-contract=fast -fno-strict-aliasing ${ARGN})
  install(TARGETS templates_${name} DESTINATION pycompile)
endfunction()

add_templates(portable 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mbmi2)
  add_templates(avx2 32 ${avx2})
  add_templates(avx512 64 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()
