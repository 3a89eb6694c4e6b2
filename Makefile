PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The notebooks to work on: all of them, or for example `make execute CHAPTER=03`.
CHAPTER ?=
NOTEBOOKS := $(sort $(wildcard notebooks/$(CHAPTER)*.ipynb))
NBVAL := $(BIN)/pytest -q --nbval-current-env --nbval-sanitize-with notebooks/nbval.cfg
# Saved outputs come from a CPU and the default seed.
AS_SAVED := CUDA_VISIBLE_DEVICES= TORCHCLINIC_SEED=0
SEED ?= 1
DEVICE ?= cpu
CONSTRAINTS ?= constraints.txt
COLAB_PYTHON ?= python3.13

.PHONY: lab setup test lint unit notebooks lax execute mutations benchmark
.PHONY: site colab capstone-benchmark tool-benchmarks ensemble-benchmark tuning-benchmark real-files

lab: setup
	$(BIN)/jupyter lab notebooks/00_start_here.ipynb --ServerApp.root_dir=.

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info[:2] <= (3, 13) else \
		"Torch Clinic needs Python 3.11 to 3.13. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --constraint $(CONSTRAINTS) --editable ".[lab,dev,bohb,site]"
	touch $@

test: lint unit notebooks

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

unit: setup
	$(BIN)/pytest -q

notebooks: setup chapter-exists
	$(AS_SAVED) $(NBVAL) --nbval $(NOTEBOOKS)

lax: setup chapter-exists
	TORCHCLINIC_SEED=$(SEED) $(NBVAL) --nbval-lax $(NOTEBOOKS)

execute: setup chapter-exists
	$(AS_SAVED) $(BIN)/python scripts/execute_notebooks.py $(NOTEBOOKS)

mutations: setup chapter-exists
	$(AS_SAVED) $(BIN)/python scripts/mutate_notebooks.py $(NOTEBOOKS)

site: setup
	$(BIN)/python scripts/build_site.py

colab:
	scripts/check_colab.sh $(COLAB_PYTHON) .venv-colab

benchmark: setup chapter-exists
	$(BIN)/python benchmarks/chapters.py $(NOTEBOOKS)

tool-benchmarks: setup
	$(BIN)/python benchmarks/checkpoints.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/pruning.py
	$(BIN)/python benchmarks/profiling.py --seconds 0.5

ensemble-benchmark: setup
	$(BIN)/pip install --quiet --constraint $(CONSTRAINTS) --editable ".[benchmark]"
	$(BIN)/python benchmarks/ensemble.py --device $(DEVICE)

capstone-benchmark: setup
	$(BIN)/python benchmarks/capstone.py

tuning-benchmark: setup
	$(BIN)/python benchmarks/tuning.py

# Lightning goes in a folder of its own, so that it cannot change the notebooks' environment.
real-files: setup
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(VENV)/real-files \
		lightning lightning-utilities torchmetrics
	PYTHONPATH=$(abspath $(VENV))/real-files $(BIN)/pytest -q tests/real_files/check_real_files.py

.PHONY: chapter-exists
chapter-exists:
	$(if $(NOTEBOOKS),,$(error No notebook starts with "$(CHAPTER)". Give two digits, as in CHAPTER=03))
