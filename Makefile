PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CXX_FILES := $(wildcard $(foreach kind,cc h,kernels/*.$(kind) kernels/*/*.$(kind))) tests/ops/check.cc
BUILD_FILES := pyproject.toml CMakeLists.txt $(CXX_FILES)

.PHONY: demo test soak hub sanitize lowest lint docs benchmark gpu-check

demo: $(VENV)/.core
	$(BIN)/fnn train mnist --out runs/demo --overwrite

test: $(VENV)/.test
	$(BIN)/pytest -q -n auto --dist worksteal $(ARGS)

soak: $(VENV)/.test
	FNN_DRAWS=500 FNN_KILLS=50 $(BIN)/pytest -q -n auto --dist worksteal -m "" -k "plain_loop or killed_at or random_trees or random_composition"
	$(BIN)/python -m benchmarks.precision

hub: $(VENV)/.test
	$(BIN)/python -c "import torch, transformers"
	FNN_ALL_CHECKPOINTS=1 $(BIN)/pytest -q -m pretrained tests/models

sanitize: $(VENV)/.test
	bash kernels/sanitize.sh $(BIN)

lowest:
	uv venv -q --clear -p 3.11 .venv-lowest
	uv pip install -q -p .venv-lowest --resolution lowest-direct -e ".[test,pretrained]"
	.venv-lowest/bin/pytest -q -n auto --dist worksteal -m "not pretrained" --ignore tests/test_notebooks.py $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	printf '%s\n' $(filter %.cc,$(CXX_FILES)) | xargs -P2 -I{} $(BIN)/clang-tidy --quiet {} -- -std=c++17 \
	  $(if $(filter x86_64,$(shell uname -m)),-mavx2 -mfma) -Wall -Wextra -Ikernels \
	  -isystem "$$($(BIN)/python -c 'import jax; print(jax.ffi.include_dir())')"

docs: $(VENV)/.docs
	$(BIN)/sphinx-build -q -W --keep-going docs build/docs

benchmark: $(VENV)/.benchmark
	$(BIN)/python -m benchmarks $(ARGS)

# It installs nothing, and takes fnn from src.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: $(BUILD_FILES) | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.%: $(BUILD_FILES) | $(BIN)/python
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
