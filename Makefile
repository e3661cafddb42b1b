PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test soak lowest lint docs benchmark

demo: $(VENV)/.core
	$(BIN)/fnn train mnist --out runs/demo --overwrite

test: $(VENV)/.test
	$(BIN)/pytest -q -n auto --dist worksteal $(ARGS)

soak: $(VENV)/.test
	FNN_DRAWS=500 FNN_KILLS=50 $(BIN)/pytest -q -n auto --dist worksteal -m "" -k "plain_loop or killed_at or random_trees"
	$(BIN)/python -m benchmarks.precision

lowest:
	uv venv -q --clear -p 3.11 .venv-lowest
	uv pip install -q -p .venv-lowest --resolution lowest-direct -e ".[test,pretrained]"
	.venv-lowest/bin/pytest -q -n auto --dist worksteal -m "not pretrained" --ignore tests/test_notebooks.py $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/sphinx-build -q -W --keep-going docs build/docs

benchmark: $(VENV)/.benchmark
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
