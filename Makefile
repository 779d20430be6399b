# The first run makes a virtual environment. TORCH chooses its torch: make test TORCH=torch==2.14.1
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
PYTEST_ARGS ?=

BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed-$(subst =,,$(TORCH))
NATIVE_SOURCES = $(shell find csrc examples tests -name '*.cpp' -o -name '*.h' -o -name '*.cu*')

.PHONY: demo test lint format library

demo: library
	$(BIN)/python examples/char_lstm.py $(TEXT)

test: library
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal $(PYTEST_ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

library: $(INSTALLED)
	$(BIN)/python -c 'import torch_tensorarray'

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	rm -f $(VENV)/installed-*
	$(BIN)/pip install '$(TORCH)' --editable '.[test,lint]'
	touch $@
