PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test soak lint docs benchmark

demo: $(VENV)/.core
	$(BIN)/fnn train mnist --out runs/demo --overwrite

test: $(VENV)/.test
	$(BIN)/pytest -q -n auto --dist worksteal $(ARGS)

soak: $(VENV)/.test
	FNN_DRAWS=500 FNN_KILLS=50 $(BIN)/pytest -q -n auto --dist worksteal -m "" -k "plain_loop or killed_at"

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
