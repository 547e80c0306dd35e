PYTHON ?= python3
BIN := .venv/bin
PYTEST_FLAGS ?= --numprocesses 2 --dist loadfile

.PHONY: install quickstart test test-oldest benchmark check-gpu lint

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev,test]"
	touch $@

.venv-oldest/installed: pyproject.toml scripts/lower_bounds.py
	$(PYTHON) -m venv .venv-oldest
	$(PYTHON) scripts/lower_bounds.py > .venv-oldest/lower-bounds.txt
	.venv-oldest/bin/pip install --no-compile --requirement .venv-oldest/lower-bounds.txt --editable ".[test]"
	touch $@

quickstart: install
	$(BIN)/python scripts/quickstart.py

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_FLAGS)

test-oldest: .venv-oldest/installed
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest $(PYTEST_FLAGS)

benchmark: install
	$(BIN)/python -m scripts.benchmark $(FLAGS)

check-gpu: install
	$(BIN)/python -m scripts.check_gpu $(FLAGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
