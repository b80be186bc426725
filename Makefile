PYTHON ?= python3
BIN := .venv/bin
DEVICE ?= cuda
DATA ?= ../shared/data
GPU_PYTHON ?= $(firstword $(wildcard .venv-lightning/bin/python $(BIN)/python) $(PYTHON))
CARRIED ?= $(if $(wildcard .venv/.installed),,$(wildcard build/carry/*.tar.xz))
SITE := import site; print(site.getsitepackages()[0])

.PHONY: setup environments demo quick test test-torch test-oldest test-paddle test-mace test-lightning test-deepmd31 lint bench gpu-check gpu-carry

setup: .venv/.installed

environments: setup $(foreach name,torch oldest paddle mace lightning deepmd31,.venv-$(name)/.installed)

demo: setup
	$(BIN)/python examples/demo.py

# For use while editing: the engine in one process, ranks joined in memory, and the common code through the toy trainer.
quick: setup
	$(BIN)/pytest -q -n 2 -m "not slow" tests/engine tests/plan tests/runs tests/conformance tests/project/test_layers.py

test: setup
	$(BIN)/pytest -q -n 2
	@echo "Left out, as they need other environments: make test-mace test-lightning test-deepmd31 test-torch test-oldest test-paddle"

# The engine's tests, each in an environment that holds one framework.
test-torch test-oldest test-paddle: test-%: .venv-%/.installed
	.venv-$*/bin/pytest -q -n 2 tests/engine tests/ranks

# The other trainers and the older DeePMD-kit, each in an environment that adds it to the packages of .venv.
test-mace test-lightning test-deepmd31: test-%: .venv-%/.installed
	.venv-$*/bin/python -m pytest -q -n 2 tests/$*_trainer $(if $(filter-out deepmd31,$*),tests/conformance)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: setup .venv-mace/.installed .venv-lightning/.installed
	$(BIN)/python benchmarks/run.py $(ARGS)
	$(BIN)/python benchmarks/deepmd_packing.py
	$(BIN)/python benchmarks/deepmd_sharing.py
	$(BIN)/python benchmarks/deepmd_speed.py
	$(BIN)/python benchmarks/deepmd_atoms.py $(if $(AGAINST),--against $(AGAINST))
	$(BIN)/python benchmarks/large_frame.py dpa3 $(DATA)/water
	.venv-mace/bin/python benchmarks/large_frame.py mace $(DATA)/water --large 3072 12288
	.venv-lightning/bin/python benchmarks/large_frame.py nequip $(DATA)/water --both 768
	$(BIN)/python benchmarks/large_frame.py plot runs
	.venv-mace/bin/python benchmarks/mace_memory.py $(DATA)/water
	.venv-mace/bin/python benchmarks/mace_ranks.py $(DATA)/solvent
	.venv-lightning/bin/python benchmarks/nequip_error.py $(DATA)
	$(BIN)/python benchmarks/inference.py
	$(BIN)/python benchmarks/time_to_error.py $(DATA)
	$(BIN)/python benchmarks/kernels.py
	$(if $(AGAINST),$(BIN)/python benchmarks/against.py --against $(AGAINST) --count)

# For a machine with only Python 3.12 and PyTorch 2.11, `make gpu-carry` packs the rest into build/carry, to be
# copied there with the checkout. PARTS chooses among engine, se_e2_a, dpa3, mace and nequip.
gpu-check:
	$(GPU_PYTHON) tests/gpu/check.py --device $(DEVICE) $(if $(CARRIED),--carried) $(PARTS)

gpu-carry:
	$(PYTHON) tests/gpu/carry.py

define install
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -r $<
	touch $@
endef

.venv/.installed: requirements/main.txt requirements/main-pins.txt pyproject.toml
	$(install)

$(foreach name,mace lightning deepmd31,.venv-$(name)/.installed): .venv-%/.installed: requirements/%.txt requirements/%-pins.txt .venv/.installed
	$(PYTHON) -m venv $(@D)
	$(BIN)/python -c "$(SITE)" > $$($(@D)/bin/python -c "$(SITE)")/main.pth
	$(@D)/bin/pip install -q -r $<
	touch $@

.venv-%/.installed: requirements/%.txt requirements/%-pins.txt pyproject.toml
	$(install)
