# Every target does its own set-up, in .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
CXX_FILES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 8
CASES ?= 200000
SEED ?= 0
CUDA ?= 12.6 12.8 13.0 cpu

# Two architectures keep development builds short. Wheels take the full list.
build demo test test-quick test-all test-wheel compat soak: export TORCH_CUDA_ARCH_LIST ?= 8.0;9.0+PTX

# The tests need a CUDA toolkit, though no GPU. Where there is none, they get NVIDIA's from PyPI.
ifeq ($(CUDA_HOME)$(shell command -v nvcc)$(wildcard /usr/local/cuda/bin/nvcc),)
TOOLKIT := .venv/toolkit/nvidia/cu13
test test-quick test-all simulator test-wheel compat soak mutants: export CUDA_HOME := $(CURDIR)/$(TOOLKIT)
endif

.PHONY: build demo cpu-kernels simulator sanitized test test-all soak mutants test-wheel compat wheels benchmark lint format clean

build: .venv/.installed
	$(BIN)/python setup.py -q build_ext --inplace

# It installs only what it needs, and the kernels compile while torch arrives. With no GPU, SAFEOPS_CUDA=1 asks for CUDA.
demo: export SAFEOPS_CUDA ?= $(shell nvidia-smi -L >/dev/null 2>&1 || echo 0)
demo:
	@$(MAKE) --no-print-directory --silent --jobs 2 .venv/.demo $(if $(wildcard .venv/.demo),,cpu-kernels)
	@$(BIN)/python setup.py -q build_ext --inplace
	@$(BIN)/python -m safeops demo

cpu-kernels: .venv/.created
	$(BIN)/python -m build_support.kernels

simulator: .venv/.installed $(TOOLKIT)
	$(MAKE) build
	$(BIN)/python -m tests.simulator.build

sanitized: .venv/.installed
	$(BIN)/python -m build_support.instrumented

test: simulator
	$(PYTEST) -m "not slow"

.PHONY: test-quick
test-quick: simulator
	$(PYTEST) -m "not slow" $$(cat tests/quick.txt)

test-all: simulator .venv-cuda/.installed
	$(BIN)/pip install -q torch-geometric
	FORCE_ONLY_CPU=1 $(BIN)/pip install -q --no-build-isolation torch-scatter
	$(PYTEST)

# Fewer cases go through the optimised kernels, the simulator and the compilers. A run resumes from build/soak.
RANDOM_CALLS = $(BIN)/python -m tests.random_calls --first $(SEED) --log $(CURDIR)/build/soak/log.jsonl
soak: export OMP_NUM_THREADS := 1
soak: export OMP_WAIT_POLICY := passive
soak: simulator sanitized
	$(RANDOM_CALLS) --cases $$(($(CASES) / 10))
	$(RANDOM_CALLS) --cases $$(($(CASES) / 20)) --device simulated
	$(RANDOM_CALLS) --cases $$(($(CASES) / 500)) --way aot_eager
	$(RANDOM_CALLS) --cases $$(($(CASES) / 20000)) --way inductor
	cd build/sanitized && . ./environment && \
		$(BIN)/python -m pytest -q --capture=sys --devices=cpu -m "not slow" tests/ops/test_primitives.py tests/ops/test_odd_inputs.py && \
		$(RANDOM_CALLS) --cases $(CASES)

mutants: .venv/.installed $(TOOLKIT)
	$(BIN)/python -m tests.mutants

# One wheel, with the torch, the toolkit and the objects of `make test`.
test-wheel: .venv/.installed $(TOOLKIT)
	$(BIN)/python scripts/build_wheels.py --output build/wheels --torch installed --cuda \
		"$$($(BIN)/python -c 'from build_support.toolkit import find_toolkit; print(find_toolkit().release)')"

# TORCH="2.11 2.14" takes only those, and WHEEL=path builds none.
compat: .venv/.installed $(TOOLKIT)
	$(BIN)/python scripts/compat.py $(if $(TORCH),--torch $(TORCH)) $(if $(WHEEL),--wheel $(WHEEL)) -- -n auto --maxprocesses 8

wheels: .venv/.installed
	$(BIN)/python scripts/build_wheels.py --cuda $(CUDA)

benchmark: build
	$(BIN)/python -m benchmarks

.PHONY: docs
docs: .venv-docs/.installed
	NO_MKDOCS_2_WARNING=1 .venv-docs/bin/mkdocs build

lint: .venv/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/check-jsonschema --builtin-schema vendor.github-workflows .github/workflows/*.yml
	$(BIN)/zizmor --quiet --offline --strict-collection .github
	$(if $(shell command -v actionlint),actionlint)

format: .venv/.installed
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

clean:
	rm -rf build safeops/_lib safeops/*.so

# The .pth file puts this checkout on the path, as an editable install would.
.venv/.created:
	@echo "safeops: making .venv"
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q ninja
	echo "$(CURDIR)" > "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/safeops.pth"
	touch $@

.venv/.demo: requirements-demo.txt | .venv/.created
	@echo "safeops: installing torch into .venv"
	$(BIN)/pip install -q --no-compile -r requirements-demo.txt
	touch $@

# `make demo` saves time by leaving torch without bytecode, which the tests' many imports would pay for.
.venv/.installed: requirements-dev.txt requirements-test.txt requirements-demo.txt | .venv/.created
	$(BIN)/pip install -q -r requirements-dev.txt
	$(if $(wildcard .venv/.demo),$(BIN)/python -m compileall -qq -j 0 .venv/lib || true)
	touch .venv/.demo $@

.venv/toolkit/nvidia/cu13: | .venv/.installed
	$(BIN)/pip install -q --target .venv/toolkit 'cuda-toolkit[nvcc,cudart,crt,nvvm,cccl]==13.0.3'

.venv-docs/.installed: requirements-docs.txt
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/pip install -q -r requirements-docs.txt
	touch $@

# A CUDA build of torch, which imports without a GPU.
.venv-cuda/.installed:
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install -q torch==2.14.1 numpy ninja
	touch $@
