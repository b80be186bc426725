PYTHON ?= python3
BIN := .venv/bin
SITE := import site; print(site.getsitepackages()[0])

.PHONY: setup demo quick test test-torch test-oldest test-paddle test-mace test-lightning lint bench

setup: .venv/.installed

demo: setup
	$(BIN)/python examples/demo.py

test: setup
	$(BIN)/pytest -q -n 2

# The engine's conformance suite, each in an environment that holds one framework.
test-torch test-oldest test-paddle: test-%: .venv-%/.installed
	.venv-$*/bin/pytest -q -n 2 tests/engine tests/ranks

# The other trainers, each in an environment that adds it to the packages of .venv.
test-mace test-lightning: test-%: .venv-%/.installed
	.venv-$*/bin/python -m pytest -q -n 2 tests/$*_trainer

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

.venv-mace/.installed .venv-lightning/.installed: .venv-%/.installed: requirements/%.txt requirements/%-pins.txt .venv/.installed
	$(PYTHON) -m venv $(@D)
	$(BIN)/python -c "$(SITE)" > $$($(@D)/bin/python -c "$(SITE)")/main.pth
	$(@D)/bin/pip install -q -r $<
	touch $@

.venv-%/.installed: requirements/%.txt requirements/%-pins.txt pyproject.toml
	$(install)
