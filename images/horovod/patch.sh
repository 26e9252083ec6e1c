#!/bin/sh
# Lets the source of Horovod 0.28.1, in the current folder, build for the CPU against today's frameworks.
set -eu
# TensorFlow's headers need C++17, and torch's C++20.
sed -i 's/CMAKE_CXX_STANDARD 14/CMAKE_CXX_STANDARD 17/' CMakeLists.txt
sed -i '/^add_library(/i set(CMAKE_CXX_STANDARD 20)' horovod/torch/CMakeLists.txt
# TensorFlow's headers no longer have what Horovod's XLA operations include.
sed -i '/xla_mpi_ops.cc/d' horovod/tensorflow/CMakeLists.txt
# Even where torch is built for CUDA and nvcc is found.
sed -i 's/torch.version.cuda is not None/False/' cmake/Modules/FindPytorch.cmake
# Without the debugging information that takes much of the time.
sed -i "s/'RelWithDebInfo'/'Release'/" setup.py
sed -i "/^project(/a set(CMAKE_CXX_FLAGS_RELEASE \"${OPTIMISE:--O3} -DNDEBUG\")" CMakeLists.txt
