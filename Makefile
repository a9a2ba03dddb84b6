PYTHON ?= python3
BIN := .venv/bin
# The GPU check needs no installation, but uses the one in .venv if there is one.
CHECK_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
DEVICE ?= cuda
OUTPUT ?= gpu-check.txt
# These describe the Linux machine that the wheels are for.
FOR_PYTHON ?= $(shell $(CHECK_PYTHON) -c 'import sysconfig; print(sysconfig.get_python_version())')
FOR_PROCESSOR ?= x86_64

# Two processes share the cores, so torch's idle threads must sleep. A file stays in one, with its costly fixtures.
PYTEST_IN_PARALLEL := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-long test-slow test-oldest benchmark gpu-check gpu-wheels lint install

demo: install
	$(BIN)/ordsweep run demo

test: install
	$(PYTEST_IN_PARALLEL) -m "not long and not slow"

test-long: install
	$(PYTEST_IN_PARALLEL) -m "long and not slow"

test-slow: install
	$(BIN)/pytest -m slow
	$(MAKE) gpu-wheels FOR_PROCESSOR=$(shell uname -m)
	OMP_WAIT_POLICY=PASSIVE $(MAKE) gpu-check DEVICE=cpu

# This turns each dependency's lower bound in pyproject.toml into a pin, and tests in an environment of its own.
test-oldest:
	$(PYTHON) -m venv --clear .venv-oldest
	sed -nE 's/^    "([a-z0-9-]+)(\[.*\])?>=([0-9.]+).*/\1==\3.*/p' pyproject.toml > .venv-oldest/pins.txt
	.venv-oldest/bin/pip install --quiet --constraint .venv-oldest/pins.txt --editable ".[dev]"
	.venv-oldest/bin/pytest -m "not slow"

benchmark: install
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/many_trials.py
	$(BIN)/python benchmarks/waiting.py
	$(BIN)/python benchmarks/frozen_study.py
	$(BIN)/python benchmarks/edits.py
	$(BIN)/python benchmarks/predicting.py
	$(BIN)/python benchmarks/commands.py
	$(BIN)/python benchmarks/head.py
	$(BIN)/python benchmarks/serving.py

gpu-check:
	$(CHECK_PYTHON) benchmarks/gpu_check.py --device $(DEVICE) --output "$(OUTPUT)"

# pandas brings NumPy along, but the machine's own is the one to check.
gpu-wheels:
	rm -rf gpu-wheels
	$(CHECK_PYTHON) -m pip download --quiet --dest gpu-wheels --only-binary :all: --python-version $(FOR_PYTHON) \
		--platform manylinux_2_28_$(FOR_PROCESSOR) --platform manylinux2014_$(FOR_PROCESSOR) \
		--constraint constraints.txt --requirement benchmarks/gpu-wheels.txt
	rm gpu-wheels/numpy-*.whl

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
