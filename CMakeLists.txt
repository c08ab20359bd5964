cmake_minimum_required(VERSION 3.20)
project(pycompile LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_C NO_EXTRAS csrc/frame_hook.cpp csrc/guards.cpp csrc/module.cpp csrc/plan.cpp csrc/tensor.cpp)
target_compile_options(_C PRIVATE -Wall)
target_link_libraries(_C PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _C DESTINATION pycompile)
