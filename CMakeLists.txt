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
  target_compile_options(templates_${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-gnu-unique>)  # for objcopy
  install(TARGETS templates_${name} DESTINATION pycompile)
  if(NOT name STREQUAL "portable")  # `export` links the same objects into a model's library
    add_library(archive_${name} STATIC $<TARGET_OBJECTS:templates_${name}>)
    set_target_properties(archive_${name} PROPERTIES PREFIX "" OUTPUT_NAME templates_${name} LINKER_LANGUAGE CXX)
    install(TARGETS archive_${name} DESTINATION pycompile)
  endif()
endfunction()

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  add_templates(neon 16 -fno-schedule-insns)  # scheduling before registers are allocated makes the tiles spill
else()
  add_templates(portable 16)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mbmi2)
  add_templates(avx2 32 ${avx2})
  add_templates(avx512 64 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()

# `export` compiles its host with the compiler that links the library, so that the two agree on the C++ runtime. For
# another architecture it compiles the templates too.
file(GLOB_RECURSE export_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
     csrc/export/* csrc/runtime/* csrc/templates/* pycompile/inductor/cpp/*.h)
add_custom_command(
  OUTPUT ${PROJECT_BINARY_DIR}/sources.zip
  COMMAND ${CMAKE_COMMAND} -E tar cf ${PROJECT_BINARY_DIR}/sources.zip --format=zip ${export_sources}
  DEPENDS ${export_sources}
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
add_custom_target(sources ALL DEPENDS ${PROJECT_BINARY_DIR}/sources.zip)
install(FILES ${PROJECT_BINARY_DIR}/sources.zip DESTINATION pycompile)
