cmake_minimum_required(VERSION 3.18)
project(roundel LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP REQUIRED)

nanobind_add_module(_native NOMINSIZE
  csrc/module.cpp
  csrc/collective/links.cpp
  csrc/collective/mesh.cpp
  csrc/collective/pack.cpp
  csrc/collective/pod.cpp
  csrc/collective/products.cpp
  csrc/collective/reduce.cpp
  csrc/collective/window.cpp
  csrc/embedding/bindings.cpp
  csrc/embedding/cpu/group.cpp
  csrc/embedding/cpu/rows.cpp
  csrc/embedding/cpu/sums.cpp
  csrc/embedding/device/simulated.cpp
  csrc/optim/bindings.cpp
  csrc/optim/cpu.cpp
  csrc/optim/simulated.cpp)
target_include_directories(_native PRIVATE csrc)
target_compile_features(_native PRIVATE cxx_std_17)
# No contraction into FMA: every instruction set must round alike, or ranks on unlike nodes would drift apart.
target_compile_options(_native PRIVATE
  $<$<COMPILE_LANGUAGE:CXX>:-O3 -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math>)
target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)

include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
  endif()
  enable_language(CUDA)
  # The runtime is linked statically, so the module also loads on machines without CUDA.
  add_library(cuda_kernels STATIC csrc/collective/pack.cu csrc/embedding/device/cuda.cu csrc/optim/cuda.cu)
  set_target_properties(cuda_kernels PROPERTIES CUDA_STANDARD 17 POSITION_INDEPENDENT_CODE ON)
  target_include_directories(cuda_kernels PRIVATE csrc)
  target_compile_options(cuda_kernels PRIVATE --fmad=false --extended-lambda)
  target_compile_definitions(_native PRIVATE ROUNDEL_CUDA)
  target_link_libraries(_native PRIVATE cuda_kernels)
endif()

install(TARGETS _native LIBRARY DESTINATION roundel)
