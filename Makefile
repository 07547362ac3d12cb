# Each target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
PINS ?=
ARGS ?=
BIN := $(VENV)/bin

.PHONY: demo test bench lint

demo: $(VENV)/.demo
	$(BIN)/ovrtx-device demo $(ARGS)

test: $(VENV)/.test
	$(BIN)/python -m pytest $(ARGS)

bench: $(VENV)/.test
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

EXTRAS_demo := ovstage
EXTRAS_test := ovstage,cuda,test
EXTRAS_lint := ovstage,cuda,test,dev

$(VENV)/.demo $(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS_$*)]" $(PINS)
	touch $@
