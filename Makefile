# Each target sets up its own virtual environment. Only Python and make are needed.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# The oldest Keras that pyproject.toml admits, with KerasCV, which needs a Keras that old.
OLDEST = $(VENV)/oldest-keras
# One thread a process: the backends run side by side, and spinning threads slow each other.
PYTEST = OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -p no:cacheprovider
JOBS ?= 2

.PHONY: demo test lint test-tensorflow test-jax test-torch test-oldest

demo: $(VENV)/bench.installed
	$(BIN)/keras-lrr compare

test: lint $(OLDEST)
	$(MAKE) -j $(JOBS) -k test-tensorflow test-jax test-oldest test-torch

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-tensorflow test-jax test-torch: $(VENV)/dev.installed
	KERAS_BACKEND=$(@:test-%=%) $(PYTEST)

test-oldest: $(OLDEST)
	PYTHONPATH=$(abspath $(OLDEST)) KERAS_BACKEND=tensorflow $(PYTEST) -m core

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	touch $@

$(OLDEST): $(VENV)/dev.installed
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $@ keras==3.12.0 keras-cv regex
	touch $@
