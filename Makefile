PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-torch test-paddle lint bench

setup: .venv/.installed

demo: setup
	$(BIN)/python examples/demo.py

test: setup
	$(BIN)/pytest -q -n 2

# The engine's conformance suite, each in an environment that holds one framework.
test-torch test-paddle: test-%: .venv-%/.installed
	.venv-$*/bin/pytest -q -n 2 tests/engine tests/ranks

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: setup
	$(BIN)/python benchmarks/run.py $(ARGS)

define install
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -r $<
	touch $@
endef

.venv/.installed: requirements/main.txt requirements/main-pins.txt pyproject.toml
	$(install)

.venv-%/.installed: requirements/%.txt requirements/%-pins.txt pyproject.toml
	$(install)
