PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
STEPS ?= 28
DATA ?= demo/cifar-10-batches-bin
# A folder's name reaches the recipe through the environment, so that it stays text.
override DATA := $(value DATA)
export DATA

BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed-$(EXTRAS)

.PHONY: demo test lint install

demo: $(INSTALLED)
	@$(BIN)/python demo/run.py "$$DATA" build/demo $(STEPS)

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

# mypy finds packages by their folders, so it gets one called shoehorn.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typed/shoehorn
	ln -sf ../../../convert ../../../nets ../../../profiler build/typed/shoehorn
	MYPYPATH=build/typed $(BIN)/mypy -p shoehorn.convert -p shoehorn.nets -p shoehorn.profiler

install: $(INSTALLED)

$(INSTALLED): setup.cfg setup.py $(wildcard profiler/pool/native/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@
