PYTHON ?= python3
BIN := .venv/bin

# With no C++ compiler, the one that pip can install.
EXTRAS := $(if $(shell command -v c++ || command -v g++ || command -v clang++),,[compiler])

WORKERS := --numprocesses auto --maxprocesses 4 --dist worksteal
PYTEST := $(BIN)/pytest $(WORKERS)

.PHONY: demo test test-quick test-thorough test-inductor test-triton test-targets lint docs bench

demo: .venv/installed
	$(BIN)/fnrl train ppo CartPole-v1 --seeds 32

# With these, glibc keeps large temporary arrays, and does not map each afresh.
test test-inductor test-triton: export MALLOC_MMAP_THRESHOLD_ = 1000000000
test test-inductor test-triton: export MALLOC_TRIM_THRESHOLD_ = 1000000000

# Hundreds of the tests' processes import fnrl, and Python may be told to keep no bytecode.
test: .venv/installed-dev
	$(BIN)/python -m compileall -q fnrl
	$(PYTEST)

test-thorough: .venv/installed-dev
	$(PYTEST) -m thorough

test-quick: .venv/installed-dev
	$(PYTEST) -m "not compiled and not slow"

test-inductor: .venv/installed-dev
	$(PYTEST) -m inductor

test-triton: .venvs/triton/installed
	OMP_NUM_THREADS=1 .venvs/triton/bin/pytest $(WORKERS) -p no:logging \
		-m triton tests/engine/triton

test-targets: .venv/installed-dev
	$(BIN)/pytest -m targets -rs

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A broken link, to a page or to a heading, fails the build.
docs: .venv/installed-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict
	@echo "To read and search it: $(BIN)/python -m http.server -b 127.0.0.1 -d build/site"

bench: .venv/installed-dev
	$(BIN)/python -m bench.speed

.venv/installed: pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.$(EXTRAS)'
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/installed-docs

.venv/installed-docs: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[docs,testing]'
	touch $@

# On Linux, PyPI's torch 2.11 is a CUDA build with Triton 3.6. It takes 5 GB.
.venvs/triton/installed: pyproject.toml
	test -d $(@D) || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.11.0 pytest pytest-xdist --editable '.[mujoco,testing]'
	touch $@
