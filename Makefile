PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin

.PHONY: demo test test-slow test-all test-python test-oldest coverage check bench gpu-check export outputs docs lab

# The demo needs less than development does, so it has its own, quicker set-up.
$(VENV)/.demo: settings.ini setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[fastai,demo]"
	touch $@

$(VENV)/.dev: $(VENV)/.demo
	$(BIN)/pip install --quiet --editable ".[fastai,lightning,demo,dev]"
	touch $@

demo: $(VENV)/.demo
	@$(BIN)/python -W ignore::FutureWarning tools/run_notebook.py nbs/cast_to_tensor.ipynb
	@$(BIN)/python -W ignore::FutureWarning tools/run_notebook.py nbs/tutorials/00_slow_loader.ipynb $(START)

# A fork beside another thread can hang its child. A test that times out prints each process's stack.
PYTEST := pytest --numprocesses 2 --dist loadgroup --timeout 400 -rfER
test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST) -m "not slow and not gpu" $(ARGS)

test-slow: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST) -m "slow and not gpu" $(ARGS)

test-all: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST) $(ARGS)

# The tests that need only torch and torchvision, on another Python, which comes from conda-forge,
# and on any torch: `make test-python VERSION=3.12 TORCH=2.8.0`.
VERSION ?= 3.14
TORCH ?= 2.14.1
OTHER := .python-$(VERSION)-$(TORCH)
CORE_TESTS := typed conversion transfer lifetimes properties packing loader sending streams \
	stored stored_second stored_third stored_fourth torch_names cache cache_version cache_folders speed \
	hooks kernels
$(OTHER)/.ready: settings.ini
	micromamba create --quiet --yes --prefix ./$(OTHER) -c conda-forge python=$(VERSION) pip
	$(OTHER)/bin/pip install --quiet --editable ".[core-tests]" torch==$(TORCH)
	touch $@

test-python: $(OTHER)/.ready
	OMP_NUM_THREADS=1 $(OTHER)/bin/$(PYTEST) $(CORE_TESTS:%=tests/test_%.py) $(ARGS)

# The oldest releases that settings.ini allows, and the first Pillow whose images can wait. They go
# in front of the environment's own.
OLDEST := lmdb==1.7.1 numba==0.61.0 xxhash==3.0.0 pillow==11.0.0
.oldest/.ready: settings.ini $(VENV)/.dev
	$(BIN)/pip install --quiet --upgrade --target .oldest $(OLDEST)
	touch $@

test-oldest: .oldest/.ready
	PYTHONPATH=$(CURDIR)/.oldest OMP_NUM_THREADS=1 $(BIN)/$(PYTEST) -m "not slow" \
		$(addprefix tests/test_,cache_folders.py hooks.py kernels.py speed.py) $(ARGS)

coverage: $(VENV)/.dev
	$(MAKE) test-all ARGS=--cov

check: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks cpu $(ARGS)
	$(MAKE) outputs ARGS="nbs/benchmarks.ipynb nbs/index.ipynb"

# Installs nothing: it runs offline, in the project's environment if there is one, or in $(PYTHON)'s.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu-check:
	$(GPU_PYTHON) -m pytest -v -rs tests/test_gpu*.py; tested=$$?; \
	$(GPU_PYTHON) -m benchmarks gpu $(ARGS) && exit $$tested

export: $(VENV)/.dev
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export
	$(BIN)/python tools/readme.py

outputs: $(VENV)/.dev
	$(BIN)/python tools/store_outputs.py $(ARGS)
	$(MAKE) export

docs: $(VENV)/.dev
	$(BIN)/python -m tools.build_docs

lab: $(VENV)/.dev
	$(BIN)/jupyter lab nbs
