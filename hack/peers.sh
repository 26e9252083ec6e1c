#!/usr/bin/env bash
# Builds what the benchmarks compare Roundel with, under .cache/peers: Horovod (Open MPI and Gloo), mpi4py, MPICH,
# FBGEMM and TorchRec.
# They run on .venv's Python, TensorFlow and, but for the last two, torch. It needs root on Debian or a relative, and micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH=$PWD/.venv/bin:$PATH
peers=$PWD/.cache/peers
export PYTHONPATH=$peers/site

if ! command -v mpirun.openmpi >/dev/null; then
  apt-get update -qq
  apt-get install -qq -y --no-install-recommends libopenmpi-dev openmpi-bin
fi
rm -rf "$peers"
mkdir -p "$peers/source"
# With a home of its own, micromamba registers nothing in the user's.
HOME=$peers/source micromamba create --quiet --yes --root-prefix "$peers/source/mamba" --prefix "$peers/mpich" \
  --always-copy --override-channels --channel conda-forge 'mpich=4.*'
pip install --quiet --target "$peers/site" cloudpickle psutil cffi wheel 'setuptools<80' mpi4py
# Left to itself, TorchRec would fetch the CUDA builds of FBGEMM and torch.
pip install --quiet --no-deps --target "$peers/site" fbgemm-gpu-cpu==1.9.0 torchrec==1.9.2 pyre-extensions \
  typing-inspect tensordict torchmetrics lightning-utilities tqdm iopath portalocker pyvers orjson importlib_metadata zipp
# FBGEMM loads only into the torch that it was built for.
pip install --quiet --no-compile --target "$peers/older-torch" torch==2.14.1

cd "$peers/source"
pip download --quiet --no-deps --no-build-isolation --no-binary horovod horovod==0.28.1
tar --no-same-owner --strip-components 1 -xf horovod-0.28.1.tar.gz
"$peers/../../images/horovod/patch.sh"
# Horovod's Gloo asks for a CMake older than CMake 4 admits.
CMAKE_POLICY_VERSION_MINIMUM=3.5 HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1 \
  HOROVOD_WITH_GLOO=1 HOROVOD_WITH_MPI=1 MAKEFLAGS="-j$(nproc)" \
  pip install --quiet --no-deps --no-build-isolation --target "$peers/site" .
cd ..
rm -rf source
touch built
