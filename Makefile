PYTHON ?= python3
BIN := .venv/bin

# With no C++ compiler, the one that pip can install.
EXTRAS := $(if $(shell command -v c++ || command -v g++ || command -v clang++),,[compiler])

PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-quick test-inductor test-targets lint bench

demo: .venv/installed
	$(BIN)/fnrl train ppo CartPole-v1 --seeds 32

test: .venv/installed-dev
	$(PYTEST)

test-quick: .venv/installed-dev
	$(PYTEST) -m "not compiled and not slow"

test-inductor: .venv/installed-dev
	$(PYTEST) -m inductor

test-targets: .venv/installed-dev
	$(BIN)/pytest -m targets -rs

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev
	$(BIN)/python -m bench.speed

.venv/installed: pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.$(EXTRAS)'
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
