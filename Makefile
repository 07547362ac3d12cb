# Each target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
ARGS ?=
BIN := $(VENV)/bin

.PHONY: demo test test-all bench lint

demo: $(VENV)/.demo
	$(BIN)/ovrtx-device demo $(ARGS)

test: $(VENV)/.test
	$(BIN)/python -m pytest -m "not slow" -n 2 --dist worksteal $(ARGS)
	@echo 'Left out: the slow tests (make test-all), and those listed as "not run" (a GPU: make test-all ARGS=--require-gpu).'

test-all: $(VENV)/.peers
	$(BIN)/python -m pytest $(ARGS)

bench: $(VENV)/.peers
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

EXTRAS_demo := ovstage
EXTRAS_test := ovstage,cuda,test
EXTRAS_lint := ovstage,cuda,test,dev

# An editable install is visible to mypy only in the compat mode.
$(VENV)/.demo $(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --config-settings editable_mode=compat --editable ".[$(EXTRAS_$*)]"
	touch $@

# The programs that the slow tests and the benchmarks run. Isaac Lab asks for a newer Python and for its simulator,
# and its renderer needs neither.
$(VENV)/.peers: $(VENV)/.test tests/integration/requirements.txt
	$(BIN)/python -m pip install --quiet --requirement tests/integration/requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps --ignore-requires-python isaaclab==3.0.0 'ovphysx==0.7.*'
	touch $@
