# The operator, and the agent that each training pod copies out of this image. Build from the repository's root:
#   docker build -f images/operator/Dockerfile -t roundel-operator:0.1.0 .
ARG BASE=python:3.14-slim-bookworm

FROM ${BASE} AS build
ENV PIP_CONSTRAINT=/src/constraints.txt PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
# The agent brings its own shell, since a trainer's image may have none.
RUN apt-get update && apt-get install -y --no-install-recommends busybox-static
COPY constraints.txt ./
RUN pip install scikit-build-core prometheus-client
COPY pyproject.toml LICENSE ./
COPY operator operator
COPY runtime runtime
# The operator needs none of the kernels.
RUN touch README.md \
    && pip install --no-build-isolation --no-deps --config-settings wheel.cmake=false --target /opt/roundel . \
    && PYTHONPATH=/opt/roundel python -m roundel.agent.bundle /opt/roundel-agent /bin/busybox \
    && cp /usr/share/doc/busybox-static/copyright /opt/roundel-agent/sh.copyright \
    && chmod -R a+rX /opt/roundel /opt/roundel-agent

FROM ${BASE}
COPY constraints.txt /tmp/
RUN pip install --no-cache-dir --constraint /tmp/constraints.txt kopf kubernetes prometheus-client pydantic PyYAML \
    && useradd --uid 65532 --user-group roundel
COPY --from=build /opt/roundel /opt/roundel
COPY --from=build /opt/roundel-agent /opt/roundel-agent
ENV PYTHONPATH=/opt/roundel
USER 65532:65532
CMD ["python", "-m", "roundel_operator"]
