PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

CSRC := $(shell find csrc -type f)
CXX_FILES := $(CSRC) $(wildcard benchmarks/*.cpp tests/*/*.cpp)
SCRIPTS := .ci/run hack/cluster hack/build-images $(wildcard hack/*.sh images/*/*.sh runtime/roundel/agent/*.sh)
PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: help setup demo cluster-demo cluster-up cluster-down test test-fast test-recovery test-tensorflow test-sanitizers \
	cluster-base cluster-images test-cluster test-gpu lint format bench horovod-numbers bench-cluster crd constraints images chart wheel test-install

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-16s %s\n", $$1, $$2 }' Makefile

setup: .venv/.roundel ## Make .venv and build the kernels; every other target does this when it needs to

.venv/.tools: constraints.txt .python-version
	@$(PYTHON) -V 2>&1 | grep -qF 'Python $(PYTHON_VERSION).' || \
		{ echo "Development needs Python $(PYTHON_VERSION), the newest that TensorFlow supports: make PYTHON=/path/to/it" >&2; exit 1; }
	test -x $(BIN)/python$(PYTHON_VERSION) -a -x $(BIN)/pip || $(PYTHON) -m venv --clear .venv
	$(PIP_INSTALL) --upgrade pip
	$(PIP_INSTALL) --group dev
	@touch $@

.venv/.roundel: .venv/.tools pyproject.toml CMakeLists.txt $(CSRC)
	$(PIP_INSTALL) --no-build-isolation --editable '.[torch,operator,examples]'
	@touch $@

demo: setup ## Train the DLRM example as local processes
	$(BIN)/roundel run examples/dlrm/job.yaml

cluster-demo: setup ## Train it on a local Kubernetes, which is taken down afterwards unless it was already up
	hack/cluster with $(BIN)/python hack/demo.py

cluster-up: setup ## Start the local Kubernetes, with the images and the chart installed
	hack/cluster up

cluster-down: ## Stop it
	hack/cluster down

images: ## Build the images. REGISTRY=... names them for yours, and PUSH=1 pushes them
	hack/build-images

chart: ## Package the chart into dist/, with REGISTRY's image as its default
	rm -rf build/chart && mkdir -p build && cp -r charts/roundel build/chart
	$(if $(REGISTRY),sed -i.old 's|repository: |&$(REGISTRY:%/=%)/|' build/chart/values.yaml && rm build/chart/values.yaml.old)
	$(if $(shell command -v helm),,hack/cluster tool) helm package build/chart --destination dist

wheel: setup ## Build a wheel into dist/, for this Python and any torch
	$(BIN)/pip wheel --quiet --no-deps --no-build-isolation --wheel-dir dist .

# What is mostly compiling and installing runs two at a time. The other tests have tight time limits, so they follow.
test: ## Everything that CI runs
	$(MAKE) -j2 lint cluster-base test-sanitizers
	$(MAKE) -j2 cluster-images test-install
	$(MAKE) -j1 test-fast test-recovery test-tensorflow test-cluster

# If one of these fails, test-cluster says why.
cluster-base:
	-hack/cluster base

cluster-images: cluster-base setup
	-hack/cluster images

test-fast: setup ## The quick tests
	$(BIN)/pytest --numprocesses 2 --dist loadfile --timeout 120

test-recovery: setup ## Restarts, stops and stalls of local runs. CHAOS_KILLS=200 makes it thorough
	$(BIN)/pytest tests/recovery --numprocesses 2 --timeout 120

test-tensorflow: setup ## The tests of roundel.tensorflow and roundel.keras
	$(BIN)/pytest tests/tensorflow --numprocesses 2 --timeout 240

test-sanitizers: build/sanitize/thread build/sanitize/address build/sanitize/tables build/sanitize/optim ## The kernels under the sanitizers
	for program in $^; do setarch --addr-no-randomize $$program || exit; done

build/sanitize/tables: SOURCES = $(wildcard csrc/embedding/*/*.cpp)
build/sanitize/optim: SOURCES = csrc/optim/cpu.cpp csrc/optim/simulated.cpp
build/sanitize/tables build/sanitize/optim: build/sanitize/%: Makefile $(CSRC) tests/native/%.cpp
	mkdir -p $(@D)
	$(CXX) -std=c++17 -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all -Icsrc tests/native/$*.cpp $(SOURCES) -o $@

# Ranks are threads here, since the thread sanitizer sees one process. tests/native/ranks.cpp explains the wrapping.
build/sanitize/%: Makefile $(CSRC) tests/native/ranks.cpp
	mkdir -p $(@D)
	$(CXX) -std=c++17 -O1 -g -fsanitize=$* $(if $(filter address,$*),-fsanitize=undefined) -fno-sanitize-recover=all -Icsrc -pthread \
		-Wl,--wrap=mmap,--wrap=munmap,--wrap=fcntl csrc/collective/*.cpp tests/native/ranks.cpp -o $@

test-install: wheel ## Install the wheel, and from git, and train outside the checkout. OTHER_TORCH=2.11.0 tries that too
	$(BIN)/pytest tests/install --timeout 1500

test-cluster: setup ## The tests on the local Kubernetes
	$(BIN)/pytest tests/cluster --timeout 300 -o timeout_func_only=true

# Uses the Python on the machine and fetches nothing. It needs torch, safetensors, pytest, nanobind and CMake.
test-gpu: PYTHON = python3
test-gpu: ## The tests that need a GPU
	cmake -S . -B build/gpu -DPython_EXECUTABLE="$$(command -v $(PYTHON))"
	cmake --build build/gpu --parallel
	rm -rf build/gpu/site && mkdir build/gpu/site && cp -r runtime/roundel build/gpu/site/
	cmake --install build/gpu --prefix build/gpu/site
	PYTHONPATH=$(CURDIR)/build/gpu/site $(PYTHON) -m pytest tests/gpu
	PYTHONPATH=$(CURDIR)/build/gpu/site $(PYTHON) -m benchmarks.embedding_gpu
	PYTHONPATH=$(CURDIR)/build/gpu/site $(PYTHON) -m benchmarks.adam gpu

lint: setup ## Style, types, layers, shell scripts and the chart
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/shellcheck --external-sources $(SCRIPTS)
	hack/cluster tool helm lint --strict charts/roundel

format: setup ## Rewrite the code in the house style
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

.cache/peers/built: hack/peers.sh images/horovod/patch.sh constraints.txt | setup
	hack/peers.sh

bench: setup .cache/peers/built ## Time Roundel beside its peers
	$(BIN)/python -m benchmarks.allreduce
	$(BIN)/python -m benchmarks.collectives
	$(BIN)/python -m benchmarks.embedding
	$(BIN)/python -m benchmarks.sharded
	$(BIN)/python -m benchmarks.training
	$(BIN)/python -m benchmarks.with_tensorflow
	$(BIN)/python -m benchmarks.adam torch
	$(BIN)/python -m benchmarks.adam keras
	$(BIN)/python -m benchmarks.slow_link
	$(BIN)/python -m benchmarks.restart
	$(BIN)/python -m benchmarks.checkpoints
	$(BIN)/python -m benchmarks.sweep

horovod-numbers: setup .cache/peers/built ## Record what real Horovod computes, for the tests to compare with
	for ranks in 2 3 4; do PYTHONPATH=.cache/peers/site mpirun.openmpi --allow-run-as-root --oversubscribe \
		--mca btl self,vader --mca oob_tcp_if_include lo -n $$ranks $(BIN)/python -m tests.horovod.script || exit; done

bench-cluster: setup ## Time the operator, and restarts, on the local cluster
	hack/cluster with $(BIN)/python -m benchmarks.scale
	hack/cluster with $(BIN)/python -m benchmarks.restart cluster

crd: setup ## Regenerate the CRD and the job reference from the job model, and the list of a pod's fields
	$(BIN)/python -m roundel.job.reference > docs/reference.md
	$(BIN)/python -m roundel.job.pod_fields > runtime/roundel/job/pod_fields.json
	$(BIN)/python -m roundel.job.crd > crds/distributedjobs.yaml
	cp crds/distributedjobs.yaml charts/roundel/files/

constraints: ## Pin the versions that are in .venv
	{ head -n 1 constraints.txt; $(BIN)/pip freeze --all --exclude-editable | sed -E 's/\+cpu$$//; /^(nvidia-|cuda-|triton=)/d'; } > constraints.new
	mv constraints.new constraints.txt
