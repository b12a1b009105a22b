# Each target sets up what it needs, so any of them works on a fresh machine.
PYTHON ?= python3
VENV := .venv
LATEST := .venv-latest
BIN := $(VENV)/bin
DEVICE ?= $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo cuda || echo cpu)
# For CUDA, where SGLang and vLLM cannot share an environment.
ENGINE ?= sglang
PINS := constraints/$(if $(filter cuda-vllm,$(DEVICE)-$(ENGINE)),vllm,$(DEVICE)).txt
PIP := $(BIN)/pip install --quiet --constraint $(PINS)
PYTEST_ARGS ?=
# For test-gpu: the interpreter of an environment to test as it is, such as a container's.
GPU_PYTHON ?=
IMAGE_DEVICE ?= cuda
BUILD_ARGS ?=
BENCHMARKS ?= peer savings sync overhead growth
BENCH_ARGS ?=

# Without bytecode every worker recompiles its imports, and Ray can time out.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo bench test test-fast test-full test-gpu test-wheel test-latest lint lint-image image

install: $(VENV)/.dev $(VENV)/.engines

demo: $(VENV)/.core
	$(BIN)/megarl train quickstart

bench: install $(VENV)/.bench
	test -n "$$MEGARL_GSM8K_DIR" || test -f data/gsm8k/train.parquet || $(BIN)/python tools/prepare_gsm8k.py
	for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py $(BENCH_ARGS) || exit; done

test: install
	$(BIN)/pytest -m "not full and not gpu" $(PYTEST_ARGS)

test-fast: $(VENV)/.dev
	$(BIN)/pytest -m "not slow and not sglang and not vllm" $(PYTEST_ARGS)

test-full: install
	$(BIN)/pytest -m "not gpu" $(PYTEST_ARGS)

# An engine that cannot be installed, or an environment without Ray, only skips the tests that need it.
test-gpu: $(if $(GPU_PYTHON),,$(VENV)/.dev)
	$(or $(GPU_PYTHON),$(BIN)/python) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch sees no GPU')"
	test -n "$(GPU_PYTHON)" || $(MAKE) install || echo "Going on without $(ENGINE)."
	NVIDIA_TF32_OVERRIDE=0 PYTHONPATH="$(CURDIR):$$PYTHONPATH" $(or $(GPU_PYTHON),$(BIN)/python) -m pytest tests/gpu -m gpu $(PYTEST_ARGS)

test-wheel:
	PYTHON="$(PYTHON)" tests/wheel.sh $(PINS)

test-latest: $(LATEST)/.ready
	$(LATEST)/bin/python -c "from importlib.metadata import version; print('megatron-core', version('megatron-core'))"
	$(LATEST)/bin/pytest tests/training/test_parity.py tests/training/test_ppo_parity.py tests/training/test_state_files.py \
		tests/training/test_contract.py \
		-m "not full" $(PYTEST_ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck .ci/run launch/*.sh tests/*.sh

lint-image:
	npx --yes dockerfile-utils@0.16.3 lint Dockerfile

image:
	docker build --target $(IMAGE_DEVICE) --tag megarl:$(IMAGE_DEVICE) $(BUILD_ARGS) .

# torch goes first: a package that asked for it would take the newest build, with gigabytes of CUDA.
$(VENV)/.core: setup.py $(PINS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) torch
	$(PIP) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(PIP) --editable '.[test,lint]'
	touch $@

$(VENV)/.bench: $(VENV)/.core
	$(PIP) --editable '.[bench]'
	touch $@

$(VENV)/.engines: $(VENV)/.dev constraints/engines-cpu.txt
ifeq ($(DEVICE),cuda)
	$(PIP) --editable '.[$(ENGINE)]'
else ifeq ($(shell uname -sm),Linux x86_64)
	$(PIP) --requirement constraints/engines-cpu.txt
	$(PIP) --no-deps sglang vllm compressed-tensors xgrammar apache-tvm-ffi
else
	@echo "Leaving SGLang and vLLM out: they have been run on x86-64 Linux CPUs only."
endif
	touch $@

# megatron-core 0.21 needs Python 3.12. conda-forge has both that and a CPU build of torch for it.
$(LATEST)/.ready: setup.py constraints/cpu.txt
	test -x $(LATEST)/bin/python \
		|| micromamba create --quiet --yes --prefix "$(CURDIR)/$(LATEST)" --channel conda-forge python=3.12 pip pytorch-cpu=2.13 \
		|| python3.12 -m venv --clear $(LATEST)
	$(LATEST)/bin/python -m pip install --quiet --constraint constraints/cpu.txt --editable '.[test]'
	touch $@
