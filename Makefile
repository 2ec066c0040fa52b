PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
export PATH := $(PATH):$(BIN)

.PHONY: demo test check bench gpu-check docs lab export

# The demo needs less than development does, so it has its own, quicker set-up.
$(VENV)/.demo: settings.ini setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[fastai,demo]"
	touch $@

$(VENV)/.dev: $(VENV)/.demo
	$(BIN)/pip install --quiet --editable ".[fastai,lightning,demo,dev]"
	touch $@

demo: $(VENV)/.demo
	$(BIN)/python tools/run_notebook.py nbs/tutorials/01_fastai.ipynb

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

check: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks cpu $(ARGS)

# Installs nothing: it runs offline, in the project's environment if there is one, or in $(PYTHON)'s.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu-check:
	$(GPU_PYTHON) -m pytest -m gpu -rs tests/test_gpu.py
	$(GPU_PYTHON) -m benchmarks gpu $(ARGS)

export: $(VENV)/.dev
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

docs: $(VENV)/.dev
	$(BIN)/python tools/build_docs.py

lab: $(VENV)/.dev
	$(BIN)/jupyter lab nbs
