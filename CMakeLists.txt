cmake_minimum_required(VERSION 3.18)
project(roundel LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP REQUIRED)

nanobind_add_module(_native NOMINSIZE
  csrc/module.cpp
  csrc/collective/exchange.cpp
  csrc/collective/reduce.cpp
  csrc/collective/window.cpp
  csrc/embedding/group.cpp
  csrc/embedding/rows.cpp
  csrc/embedding/sums.cpp)
target_include_directories(_native PRIVATE csrc)
target_compile_features(_native PRIVATE cxx_std_17)
# No contraction into FMA: every instruction set must round alike, or ranks on unlike nodes would drift apart.
target_compile_options(_native PRIVATE -O3 -Wall -Wextra -ffp-contract=off -fno-math-errno)
target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
install(TARGETS _native LIBRARY DESTINATION roundel)
