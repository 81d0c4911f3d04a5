# Each target sets up its own virtual environment. Only make and Python 3.14 are needed.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --quiet --no-compile
# The oldest Keras that pyproject.toml admits, which KerasHub and KerasCV need.
HUB = $(VENV)/hub-keras
# One thread a process: the backends run side by side, and spinning threads slow each other.
PYTEST = OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -p no:cacheprovider
JOBS ?= 3
# The tests start many processes, and each would compile the backends' source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs test-tensorflow test-jax test-torch test-oldest test-hub

demo: $(VENV)/bench.installed
	$(BIN)/keras-lrr compare

test: $(VENV)/dev.installed
	$(MAKE) -j $(JOBS) -k test-tensorflow test-torch test-jax test-hub test-oldest lint docs

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/dev.installed
	$(BIN)/zensical build --strict

test-tensorflow test-jax test-torch: $(VENV)/dev.installed
	KERAS_BACKEND=$(@:test-%=%) $(PYTEST) -m "not hub"

test-oldest: $(HUB)
	PYTHONPATH=$(abspath $(HUB)) KERAS_BACKEND=tensorflow $(PYTEST) -m core

test-hub: $(HUB)
	PYTHONPATH=$(abspath $(HUB)) KERAS_BACKEND=torch $(PYTEST) -m hub

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(PIP) --editable '.[$*]'
	touch $@

$(HUB): $(VENV)/dev.installed
	$(PIP) --no-deps --upgrade --target $@ keras==3.15.1 keras-hub==0.32.0 keras-cv regex \
		sentencepiece tokenizers
	touch $@
