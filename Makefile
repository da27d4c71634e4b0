PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: train test test-all test-gpu fuzz lint

# Flags go in ARGS, as in: make train ARGS="--steps 50"
train: $(VENV)/.installed
	$(BIN)/python train.py $(ARGS)

# The tests start many processes, and without bytecode each would spend most of its life compiling torch's Python.
unexport PYTHONDONTWRITEBYTECODE

# On Linux, unless CXX names a compiler, kernels are built with less optimisation. The other targets build as users do.
ifeq ($(shell uname) $(origin CXX),Linux default)
QUICK_BUILDS = PATH="$(CURDIR)/tests/bin:$$PATH" CXX=quick-g++
endif

test: $(VENV)/.dev
	$(QUICK_BUILDS) $(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow" $(ARGS)

test-all: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal $(ARGS)

# Every file with a test that needs a GPU, or uses one if it is there. Most of the time goes into compiling, and the
# longest tests are zoo's, so they start first.
GPU_TESTS = $(shell grep -rl --include='test_*.py' -e cuda.is_available -e '^def test.*\Wplace\W' tests | sort -r)
test-gpu: $(VENV)/.dev
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('This torch sees no GPU.')"
	$(BIN)/python -m pytest -q -n logical --maxprocesses 16 --dist loadgroup $(GPU_TESTS) $(ARGS)

# Random programs against plain torch, as in: make fuzz ARGS="--seed 1 --count 300 --device cuda --workers 16"
fuzz: $(VENV)/.installed
	$(BIN)/python -m tests.differential $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The pip that comes with Python 3.11 takes twice as long as a current one.
$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv --upgrade-deps $(VENV)
	$(BIN)/python -m pip install --quiet torch==$(TORCH) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet torch==$(TORCH) --editable ".[dev]"
	touch $@
