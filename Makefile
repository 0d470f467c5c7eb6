PYTHON ?= python3
BIN := .venv/bin
BUILT_FROM := setup.py $(wildcard ding_ext/training/speed/c/*.[ch])

.PHONY: demo test test-all lint peers

demo: .venv/installed
	$(BIN)/python dizoo_examples/pendulum_demo.py

test: .venv/installed-for-tests
	$(BIN)/pytest -q -n 2 --dist loadgroup -m "not slow"

test-all: .venv/installed-for-tests
	$(BIN)/pytest -q -n 2 --dist loadgroup

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# d3rlpy and TorchRL want other versions of torch and Gymnasium, so the benchmarks run them from here.
peers:
	$(PYTHON) -m venv .peers
	.peers/bin/pip install -q torch==2.13.0 d3rlpy==2.8.1 torchrl 'gymnasium[mujoco]'

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 10) <= sys.version_info < (3, 13))' || \
		{ echo "ding_ext needs Python 3.10 to 3.12. Name one: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILT_FROM) | $(BIN)/python
	@echo "Installing into .venv; the first time takes a few minutes."
	$(BIN)/pip install -q -e .
	@touch $@

.venv/installed-for-tests: $(BUILT_FROM) | $(BIN)/python
	@echo "Installing into .venv; the first time takes a few minutes."
	$(BIN)/pip install -q -e '.[test]'
	@touch $@ .venv/installed
