PYTHON ?= python$(file < .python-version)
BIN := .venv/bin

.PHONY: install demo test test-all lint

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python experiments/benchmark.py --dataset demo --models lr,rankmixer --trials 3

# Tests that start Ray need the machine to themselves.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -m "not slow and not ray"
	$(BIN)/pytest -m "not slow and ray" --durations 12

test-all: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
