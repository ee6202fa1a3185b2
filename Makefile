PYTHON ?= python3
BIN := .venv/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: run test test-integration test-compile lint setup

run: setup
	$(BIN)/twinpass generate $(MODEL) "Why is the sky blue?" --chat --temperature 0 --max-tokens 120
	$(BIN)/twinpass align $(MODEL) --quiet

test: setup
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow and not integration" --ignore tests/ops/test_compile.py

test-integration: setup
	$(BIN)/pytest -q -n 2 --dist loadfile -m "integration and not slow"

test-compile: setup
	$(BIN)/pytest -q -m "not slow" tests/ops/test_compile.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[serve,train,plot,oracles,dev]"
	touch $@
