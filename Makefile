PYTHON ?= python3
VENV ?= .venv
OLDEST_VENV ?= .venv-oldest
BIN := $(VENV)/bin
DEMO_DB ?= demo.db

.PHONY: demo test test-quick test-oldest lint

# BERT-base's feed-forward layer at 128 tokens, and a decoding step at 16 sequences and at one.
demo: $(VENV)/installed
	$(BIN)/tuner tune matmul:m=128,n=3072,k=768 matmul:m=16,n=4096,k=4096 matmul:m=1,n=4096,k=4096 --trials 24 --db $(DEMO_DB)

test: $(VENV)/installed-dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile $(TESTS)

test-quick: $(VENV)/installed-dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m "not slow" $(TESTS)

# The code that leans on torch's private names, under the oldest torch that pyproject.toml admits.
test-oldest: $(OLDEST_VENV)/installed
	$(OLDEST_VENV)/bin/python -m pytest -q -n 2 --dist loadfile $(or $(TESTS),tests/compiler tests/runtime)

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

# Most of this install is code that the tests never import, so it is not compiled ahead.
$(OLDEST_VENV)/installed: pyproject.toml constraints.txt constraints-oldest.txt
	$(PYTHON) -m venv $(OLDEST_VENV)
	awk -F== '!seen[$$1]++' constraints-oldest.txt constraints.txt > $(OLDEST_VENV)/constraints.txt
	$(OLDEST_VENV)/bin/python -m pip install -q --no-compile -c $(OLDEST_VENV)/constraints.txt \
	  -e '.[transformers]' pytest pytest-xdist torchao
	touch $@
