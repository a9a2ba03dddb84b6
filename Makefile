PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow benchmark lint install

demo: install
	$(BIN)/ordsweep run demo

test: install
	$(BIN)/pytest -m "not slow"

test-slow: install
	$(BIN)/pytest -m slow

benchmark: install
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/many_trials.py
	$(BIN)/python benchmarks/waiting.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ordsweep needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	@echo "Installing into .venv; the first time takes a few minutes."
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
