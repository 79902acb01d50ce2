PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO_DB ?= demo.db

.PHONY: demo test test-quick lint

# BERT-base's feed-forward layer at 128 tokens, and a decoding step at 16 sequences and at one.
demo: $(VENV)/installed
	$(BIN)/tuner tune matmul:m=128,n=3072,k=768 matmul:m=16,n=4096,k=4096 matmul:m=1,n=4096,k=4096 --trials 24 --db $(DEMO_DB)

test: $(VENV)/installed-dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile $(TESTS)

test-quick: $(VENV)/installed-dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m "not slow" $(TESTS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e .
	touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[dev]'
	touch $@ $(VENV)/installed
