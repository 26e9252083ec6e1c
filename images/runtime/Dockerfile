# An image to train in: torch, Roundel's library and the examples. Build from the repository's root:
#   docker build -f images/runtime/Dockerfile -t roundel-runtime:0.1.0 .
#   docker build -f images/runtime/Dockerfile -t roundel-runtime:0.1.0-cuda --build-arg FLAVOUR=cuda .
# --build-arg TENSORFLOW=yes adds TensorFlow. On a GPU that needs FLAVOUR=cuda12. PACKAGES adds any from PyPI.
ARG BASE=python:3.14-slim-bookworm

FROM ${BASE} AS base
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --user-group --create-home roundel
COPY constraints.txt /opt/roundel/

FROM base AS dependencies
ARG FLAVOUR=cpu
# pip's options for finding torch's CPU build.
ARG TORCH_SOURCE="--index-url https://download.pytorch.org/whl/cpu"
# 2.14 is the last torch that is built for CUDA 12.
ARG TORCH_CUDA12_SOURCE="--extra-index-url https://download.pytorch.org/whl/cu126"
# torch's wheels for CUDA bring that and NCCL with them. The driver comes from the node; the providers are for RDMA.
RUN case "$FLAVOUR" in \
      cpu) pip install --no-cache-dir --constraint /opt/roundel/constraints.txt --no-deps $TORCH_SOURCE torch ;; \
      cuda) ;; \
      cuda12) sed -i 's/^torch==.*/torch==2.14.*/' /opt/roundel/constraints.txt \
        && pip install --no-cache-dir --constraint /opt/roundel/constraints.txt $TORCH_CUDA12_SOURCE torch \
        && python -c 'import torch; assert torch.version.cuda[:3] == "12.", torch.version.cuda' ;; \
      *) echo "FLAVOUR must be cpu, cuda or cuda12" >&2 && false ;; \
    esac \
    && if [ "$FLAVOUR" != cpu ]; then \
      apt-get update && apt-get install -y --no-install-recommends ibverbs-providers && rm -rf /var/lib/apt/lists/*; \
    fi \
    && pip install --no-cache-dir --constraint /opt/roundel/constraints.txt \
      torch cloudpickle numpy safetensors pyarrow scikit-learn prometheus-client pydantic PyYAML typer
# Where the nodes' GPU runtimes put the driver.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM base AS build
WORKDIR /src
RUN apt-get update && apt-get install -y --no-install-recommends g++ \
    && pip install --no-cache-dir --constraint /opt/roundel/constraints.txt scikit-build-core nanobind cmake ninja
ARG FLAVOUR=cpu
# The compiler for torch's CUDA. Only from version 13 do NVIDIA's wheels hold all of it.
ARG CUDA_KEYRING=https://developer.download.nvidia.com/compute/cuda/repos/debian12/x86_64/cuda-keyring_1.1-1_all.deb
RUN if [ "$FLAVOUR" = cuda ]; then \
      pip install --no-cache-dir --target /opt/cuda 'cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.2.*' \
      && ln -s lib /opt/cuda/nvidia/cu13/lib64; \
    elif [ "$FLAVOUR" = cuda12 ]; then \
      python -c 'import sys, urllib.request as r; r.urlretrieve(*sys.argv[1:])' "$CUDA_KEYRING" /tmp/keyring.deb \
      && dpkg -i /tmp/keyring.deb && apt-get update && apt-get install -y --no-install-recommends cuda-nvcc-12-6; \
    fi
ENV PATH=/opt/cuda/nvidia/cu13/bin:/usr/local/cuda-12.6/bin:$PATH
COPY CMakeLists.txt pyproject.toml LICENSE ./
COPY csrc csrc
# Compiling ahead of the Python sources keeps an edit to them from compiling again.
RUN mkdir -p runtime/roundel operator/roundel_operator && touch README.md \
    && pip wheel --no-build-isolation --no-deps --wheel-dir /tmp .
COPY operator operator
COPY runtime runtime
RUN pip wheel --no-build-isolation --no-deps --wheel-dir /wheel .

FROM dependencies
ARG FLAVOUR=cpu
ARG TENSORFLOW=no
# The two frameworks share one process, and so one set of CUDA's libraries.
RUN case "$TENSORFLOW-$FLAVOUR" in \
      no-*) exit ;; \
      yes-cpu) package=tensorflow$([ "$(uname -m)" != x86_64 ] || echo -cpu) ;; \
      yes-cuda12) package='tensorflow[and-cuda]' ;; \
      *) echo "TENSORFLOW is yes or no, and TensorFlow 2.22 needs FLAVOUR=cpu or cuda12" >&2 && exit 1 ;; \
    esac \
    && pip install --no-cache-dir --constraint /opt/roundel/constraints.txt "$package==2.22.*" torch && pip check
ARG PACKAGES=""
RUN [ -z "$PACKAGES" ] || pip install --no-cache-dir --constraint /opt/roundel/constraints.txt $PACKAGES torch
COPY --from=build /wheel /tmp/wheel
RUN pip install --no-cache-dir --no-index --find-links /tmp/wheel 'roundel[torch,examples]'
COPY --chown=65532:65532 examples /home/roundel/examples
WORKDIR /home/roundel
USER 65532:65532
