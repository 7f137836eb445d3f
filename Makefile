PYTHON ?= python3
SECONDS ?= 60
WATCH ?= checkpoints
VENV := .venv
BIN := $(VENV)/bin
# Stubs refuse a protobuf older than their generator's, so that is old, and has its own environment.
PROTO_VENV := .venv-proto
PROTO_OUT ?= .

export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: install install-trainers run demo cluster test test-slow test-large test-gpu test-vllm test-slurm
.PHONY: test-image soak fuzz bench bench-scale bench-gpu lint proto proto-check

# An editable install has no bytecode, and under PYTHONDONTWRITEBYTECODE each process would compile it.
install: $(VENV)/installed
	$(BIN)/python -m compileall -q ckptd

$(VENV)/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[test,lint]'
	touch $@

install-trainers: install $(VENV)/trainers-installed

$(VENV)/trainers-installed: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[trainers]'
	touch $@

run: install
	$(BIN)/ckptd serve "$(WATCH)"

demo: install
	$(BIN)/ckptd demo

cluster: install
	PATH="$(CURDIR)/$(BIN):$$PATH" deploy/trial-cluster.sh

# Tests wait for about half of their time, so it takes six at once to fill two cores.
# Idle OpenMP and BLAS threads would spin.
test: install-trainers
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 6 --dist worksteal

test-slow: install-trainers
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow --numprocesses 3 --dist worksteal

test-large: install
	$(BIN)/pytest -m large -s

test-gpu: install
	$(BIN)/pytest -m gpu

test-vllm: install
	$(if $(VLLM_PYTHON),,$(error Set VLLM_PYTHON to the python of an environment that has vLLM))
	VLLM_PYTHON="$(abspath $(VLLM_PYTHON))" $(BIN)/pytest -m vllm

# Each test has a Slurm of its own, and mostly waits for it.
test-slurm: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slurm --numprocesses 6 --dist worksteal tests/deploy

test-image: install-trainers
	$(if $(TORCH_INDEX),,$(error Set TORCH_INDEX to the index of CPU wheels; see docs/deploy.md))
	TORCH_INDEX="$(TORCH_INDEX)" $(BIN)/pytest -m image -s tests/deploy

soak: install-trainers
	SOAK=1 OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 -m '' -k 'random_moments or partitions or a_year'

fuzz: install
	$(BIN)/pip install --quiet --editable '.[fuzz]'
	$(BIN)/python fuzz/run.py --seconds $(SECONDS)

$(VENV)/bench-installed: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[bench]'
	touch $@

bench: install $(VENV)/bench-installed
	$(BIN)/python benchmarks/speed.py $(PARTS)

bench-scale: install
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/page.py

bench-gpu: install $(VENV)/bench-installed
	$(BIN)/python benchmarks/gpu.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(PROTO_VENV)/installed:
	$(PYTHON) -m venv $(PROTO_VENV)
	$(PROTO_VENV)/bin/pip install --quiet grpcio-tools==1.66.2
	touch $@

proto: $(PROTO_VENV)/installed
	$(PROTO_VENV)/bin/python -m grpc_tools.protoc -Iprotos $(patsubst protos/%,%,$(wildcard protos/ckptd/v1/*.proto)) \
		--python_out=$(PROTO_OUT) --pyi_out=$(PROTO_OUT) --grpc_python_out=$(PROTO_OUT)

proto-check:
	out=$$(mktemp -d) && trap 'rm -r $$out' EXIT && $(MAKE) proto PROTO_OUT=$$out && \
		for stub in $$out/ckptd/v1/*; do diff -u ckptd/v1/$${stub##*/} $$stub || exit 1; done
