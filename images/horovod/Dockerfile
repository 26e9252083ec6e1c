# Horovod 0.28.1 on Gloo, for today's torch and TensorFlow, on the CPU. It has no MPI and no ssh: the agent gives
# each process its rank and serves the rendezvous. Build from the repository's root:
#   docker build -f images/horovod/Dockerfile -t roundel-horovod:0.1.0 .
ARG BASE=python:3.14-slim-bookworm

FROM ${BASE} AS frameworks
USER root
ENV PIP_NO_CACHE_DIR=1
# pip's options for finding torch's CPU build.
ARG TORCH_SOURCE="--index-url https://download.pytorch.org/whl/cpu"
# Horovod is compiled against these very versions. They stand here so that no other change compiles it again.
RUN pip install --no-deps $TORCH_SOURCE torch==2.16.0 \
    && pip install torch==2.16.0 'tensorflow-cpu==2.22.*' 'numpy<2.6' cloudpickle psutil pyyaml cffi packaging \
    && (id roundel || useradd --uid 65532 --user-group --create-home roundel)

FROM frameworks AS build
WORKDIR /src
RUN apt-get update && apt-get install -y --no-install-recommends g++ make cmake && pip install wheel 'setuptools<80' \
    && pip download --no-deps --no-build-isolation --no-binary horovod horovod==0.28.1 \
    && tar --no-same-owner --strip-components 1 -xf horovod-0.28.1.tar.gz
COPY images/horovod/patch.sh /tmp/
# The tests' image is built with -O0, which is quicker to compile.
ARG OPTIMISE=-O3
RUN /tmp/patch.sh \
    && HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1 HOROVOD_WITH_GLOO=1 \
      HOROVOD_WITHOUT_MPI=1 MAKEFLAGS="-j$(nproc)" pip wheel --no-deps --no-build-isolation --wheel-dir /wheel .

FROM frameworks
COPY --from=build /wheel /tmp/wheel
RUN pip install --no-deps /tmp/wheel/*.whl
COPY --chown=65532:65532 examples /home/roundel/examples
WORKDIR /home/roundel
USER 65532:65532
