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
# How many test files run at once. Each takes up to 8 GiB, and 0 runs them in pytest's own process.
TEST_JOBS ?= 2
PARALLEL := --numprocesses $(TEST_JOBS) --dist loadfile --no-loadscope-reorder
# For test-gpu: the interpreter of an environment to test as it is, such as a container's.
GPU_PYTHON ?=
# For test-cuda-rehearsal: an environment's Python 3.12 in place of .venv-latest's, and the layers to rehearse with.
REHEARSAL_PYTHON ?=
LAYERS ?= plain transformer-engine
# For gpu-wheels: the GPU machine's Python and processor.
WHEEL_PYTHON ?= 3.12
WHEEL_ARCH ?= x86_64
IMAGE_DEVICE ?= cuda
BUILD_ARGS ?=
BENCHMARKS ?= peer savings sync overhead growth
BENCH_ARGS ?=

TE := .venv-te
STARTUP := $(CURDIR)/tests/support/startup:$(CURDIR)/tests/support
# The rehearsal's interpreter, with a further folder on its path if one is given.
rehearse = CUDA_REHEARSAL=1 OMP_NUM_THREADS=1 PYTHONPATH="$(STARTUP):$(CURDIR)$(if $1,:$(CURDIR)/$1)" \
	$(or $(REHEARSAL_PYTHON),$(LATEST)/bin/python)
# On CUDA, SGLang and vLLM are little but kernels.
REHEARSED := -m "gpu and not sglang and not vllm"
BRIEF := test_cuda_rules or test_memory or test_room or flash or do_not_grow or row_counts or quantises or same_bits or same_bucket or (resume and grpo) \
	or (with_images and not frozen and not whole and not fsdp and not tp2) or (teacher and jsd) or (preference and dpo) \
	or (fp32 and (qwen3-megatron or qwen3-fsdp or mixtral) and not tp2-pp2) or (bf16 and (qwen3-megatron-tp2 or sinks-megatron-alone))
BRIEF_WITH_TE := (restores and bfloat16) or (bf16 and qwen3.5-megatron-alone) or (fp32 and deepseek and (alone or megatron-tp2) and not cp2) \
	or (within_a_tenth and pp2)
BRIEF_LATEST := qwen3-tp2-pp2-vpp2 or deepseek-tp2-ep2 or (pytorchs and megatron-lora) or (two_updates and llama) \
	or qwen3.5-moe-vl-tp2-cp2 or gpt-oss-mxfp4-tp2-cp2 or gemma3-vl-tp2-cp2 or see-qwen3-tp2-cp2-recompute-True

# Without bytecode every worker recompiles its imports, and Ray can time out.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo bench test test-fast test-full test-gpu test-wheel test-latest lint lint-image image
.PHONY: test-latest-brief test-cuda-rehearsal test-cuda-rehearsal-brief planted-faults unreached gpu-wheels

install: $(VENV)/.dev $(VENV)/.engines

demo: $(VENV)/.core
	$(BIN)/megarl train quickstart

bench: install $(VENV)/.bench
	test -n "$$MEGARL_GSM8K_DIR" || test -f data/gsm8k/train.parquet || $(BIN)/python tools/prepare_gsm8k.py
	for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py $(BENCH_ARGS) || exit; done

test: install
	$(BIN)/pytest $(PARALLEL) -m "not full and not gpu" $(PYTEST_ARGS)

test-fast: $(VENV)/.dev
	$(BIN)/pytest $(PARALLEL) -m "not slow and not sglang and not vllm" $(PYTEST_ARGS)

test-full: install
	$(BIN)/pytest $(PARALLEL) -m "not gpu" $(PYTEST_ARGS)

# An engine that cannot be installed, or an environment without Ray, only skips the tests that need it.
test-gpu: $(if $(GPU_PYTHON),,$(VENV)/.dev)
	$(or $(GPU_PYTHON),$(BIN)/python) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch sees no GPU')"
	test -n "$(GPU_PYTHON)" || $(MAKE) install || echo "Going on without $(ENGINE)."
	NVIDIA_TF32_OVERRIDE=0 PYTHONPATH="$(CURDIR):$$PYTHONPATH" $(or $(GPU_PYTHON),$(BIN)/python) -m pytest tests/gpu -m gpu $(PYTEST_ARGS)

test-cuda-rehearsal: $(LATEST)/.ready $(TE)/.ready
	$(if $(filter-out plain transformer-engine,$(LAYERS)),$(error LAYERS takes plain and transformer-engine))
	$(if $(filter plain,$(LAYERS)),$(call rehearse) -m pytest tests/gpu $(REHEARSED) $(PYTEST_ARGS))
	$(if $(filter transformer-engine,$(LAYERS)),$(call rehearse,$(TE)) -m pytest tests/gpu $(REHEARSED) $(PYTEST_ARGS))

test-cuda-rehearsal-brief: $(LATEST)/.ready $(TE)/.ready
	$(call rehearse) -m pytest tests/gpu $(REHEARSED) -k "$(BRIEF)" $(PYTEST_ARGS)
	$(call rehearse,$(TE)) -m pytest tests/gpu $(REHEARSED) -k "$(BRIEF_WITH_TE)" $(PYTEST_ARGS)

planted-faults: $(LATEST)/.ready
	$(call rehearse) tests/gpu/planted_faults.py $(REHEARSED) -k "$(BRIEF)"

unreached: export REACHED_LINES := $(CURDIR)/build/reached
unreached: export PYTHONPATH := $(STARTUP)
unreached:
	mkdir -p "$$REACHED_LINES"
	$(MAKE) test test-cuda-rehearsal
	$(BIN)/python tests/gpu/unreached.py "$$REACHED_LINES"

# What a stock PyTorch image lacks for benchmarks/gpu_check.py.
gpu-wheels: DOWNLOAD = $(PYTHON) -m pip download --quiet --dest wheels --constraint constraints/cpu.txt \
	--only-binary :all: --python-version $(WHEEL_PYTHON) \
	--platform manylinux_2_28_$(WHEEL_ARCH) --platform manylinux2014_$(WHEEL_ARCH)
gpu-wheels:
	rm -f wheels/*.whl
	$(DOWNLOAD) pydantic
	$(DOWNLOAD) --no-deps megatron-core==$(if $(filter 3.11,$(WHEEL_PYTHON)),0.16.1,0.21.0) \
		docstring-parser filetype ijson prometheus-client pytest-asyncio webencodings yamlcore

test-wheel:
	PYTHON="$(PYTHON)" tests/wheel.sh $(PINS)

test-latest: $(LATEST)/.ready
	$(LATEST)/bin/python -c "from importlib.metadata import version; print('megatron-core', version('megatron-core'))"
	$(LATEST)/bin/pytest tests/learners/test_parity.py tests/learners/test_ppo_parity.py tests/learners/test_state_files.py \
		tests/learners/test_contract.py tests/learners/test_families.py tests/learners/test_images.py \
		-m "not full" $(PYTEST_ARGS)

test-latest-brief: $(LATEST)/.ready
	$(MAKE) test-latest PYTEST_ARGS="-k '$(BRIEF_LATEST)'"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck .ci/run launch/*.sh megarl/cli/*.sh tests/*.sh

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

# Transformer Engine's Python, without its compiled parts, and flash-linear-attention's. They are on no environment's
# path, so a run can do without.
$(TE)/.ready: constraints/rehearsal.txt | $(LATEST)/.ready
	$(LATEST)/bin/python -m pip install --quiet --upgrade --no-deps --target $(TE) --requirement $<
	touch $@
