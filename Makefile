PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The notebooks to work on: all of them, or for example `make execute CHAPTER=03`.
CHAPTER ?=
NOTEBOOKS := $(sort $(wildcard notebooks/$(CHAPTER)*.ipynb))
NBVAL := $(BIN)/pytest -q --nbval-current-env --nbval-sanitize-with notebooks/nbval.cfg
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n logical --maxprocesses 4 --dist worksteal
# Saved outputs come from a CPU and the default seed.
AS_SAVED := CUDA_VISIBLE_DEVICES= TORCHCLINIC_SEED=0
SEED ?= 1
DEVICE ?= cpu
CONSTRAINTS ?= constraints.txt
COLAB_PYTHON ?= python3.13
COLAB_VENV ?= .venv-colab
REPORT ?= build/gpu-check.json
RELEASE ?= d8f1307
WORKBOOK ?= workbook
LAB_OPTIONS ?=
# The git URL that a notebook from the site installs the course from.
SOURCE ?=

.PHONY: lab setup test quick lint unit standin notebooks lax execute mutations benchmark
.PHONY: edit rerun tinker exercise-mutations browser gpu-check gpu-wheels released-notebooks
.PHONY: site colab capstone-benchmark tool-benchmarks ensemble-benchmark tuning-benchmark real-files

# A learner's own copy: git ignores it, and a notebook that is there is never overwritten.
lab: setup
	$(BIN)/torchclinic init "$(WORKBOOK)"
	$(BIN)/torchclinic lab "$(WORKBOOK)" $(LAB_OPTIONS)

# For authors: the notebooks themselves, with their saved outputs.
edit: setup
	$(BIN)/torchclinic lab notebooks $(LAB_OPTIONS)

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) scripts/install_course.py --venv $(VENV) --constraints $(CONSTRAINTS)
	touch $@

test: lint unit standin notebooks

quick: lint
	$(PYTEST) -m "not slow"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

chromium: setup
	$(BIN)/python scripts/chromium.py

unit: chromium
	$(PYTEST)

# Installing the stand-in accelerator cannot be undone, so it gets processes of its own.
standin: setup
ifeq ($(shell uname),Linux)
	$(PYTEST) --device standin
	$(PYTEST) --device standin-no-float64
else
	@echo "The stand-in accelerator needs Linux, so its tests did not run."
endif

# It installs nothing, so it also runs where torch is already there and the network is not.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) scripts/gpu_check.py --report $(REPORT)

gpu-wheels: setup
	$(BIN)/pip wheel --quiet --no-deps --constraint $(CONSTRAINTS) --wheel-dir build/gpu-wheels \
		GPUtil torch-pruning torchinfo

# Learners keep their copies, so the last release's notebooks must run on today's package.
released-notebooks: setup
	rm -rf build/released && mkdir -p build/released
	git archive $(RELEASE) notebooks | tar -x -C build/released
	$(AS_SAVED) $(NBVAL) --nbval-lax build/released/notebooks

# Most cells keep one core busy, so two chapters run at once. `loadscope` keeps each one whole.
notebooks: setup chapter-exists
	$(AS_SAVED) OMP_NUM_THREADS=1 $(NBVAL) --nbval -n 2 --dist loadscope $(NOTEBOOKS)

lax: setup chapter-exists
	TORCHCLINIC_SEED=$(SEED) $(NBVAL) --nbval-lax $(NOTEBOOKS)

execute: setup chapter-exists
	$(AS_SAVED) $(BIN)/python scripts/execute_notebooks.py $(NOTEBOOKS)

mutations: setup chapter-exists
	$(AS_SAVED) $(BIN)/python scripts/mutate_notebooks.py $(NOTEBOOKS)

rerun: setup chapter-exists
	$(AS_SAVED) $(BIN)/python scripts/try_as_learner.py rerun $(NOTEBOOKS)

tinker: setup chapter-exists
	$(AS_SAVED) $(BIN)/python scripts/try_as_learner.py tinker $(NOTEBOOKS)

exercise-mutations: setup chapter-exists
	$(BIN)/python scripts/mutate_exercises.py $(NOTEBOOKS)

browser: chromium chapter-exists
	$(AS_SAVED) $(BIN)/python scripts/browse_chapters.py $(NOTEBOOKS)

site: setup
	rm -rf build/site
	$(BIN)/python scripts/build_site.py --source "$(SOURCE)"

site-messages: setup
	$(BIN)/python scripts/record_messages.py

colab:
	scripts/check_colab.sh $(COLAB_PYTHON) $(COLAB_VENV)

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
	$(BIN)/python benchmarks/ensemble_engines.py --device $(DEVICE)
	$(BIN)/python benchmarks/ensemble_against_jax.py --device $(DEVICE)

estimator-benchmark: setup
	$(BIN)/python benchmarks/estimators.py

marking-benchmark: setup
	$(BIN)/python benchmarks/marking.py
	$(BIN)/python benchmarks/marking.py --every-chapter
	$(BIN)/python benchmarks/marking.py --release $(RELEASE)

capstone-benchmark: setup
	$(BIN)/python benchmarks/capstone.py

transformers-benchmark: setup
	$(BIN)/python benchmarks/transformers_shrink.py

tuning-benchmark: setup
	$(BIN)/python benchmarks/tuning.py

# These go in a folder of their own, so that they cannot change the notebooks' environment.
real-files: setup
	$(BIN)/pip install --quiet --upgrade --target $(VENV)/real-files hydra-core torchao
	PYTHONPATH=$(abspath $(VENV))/real-files $(BIN)/pytest -q tests/real_files/check_real_files.py
	$(BIN)/pytest -q tests/real_files/check_real_shrinking.py

real-models: setup
	$(BIN)/pytest -q tests/real_files/check_real_models.py

corpus-score: setup
	$(BIN)/pip install --quiet --no-deps torchtest2
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/corpus_score.py

watch-benchmark: setup
	$(BIN)/python benchmarks/watch.py --device $(DEVICE) $(OPTIONS)

# TraceML goes in a folder of its own, so that it cannot change the notebooks' environment.
breakdown-benchmark: setup
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(VENV)/traceml \
		traceml-ai==0.5.0 rich nvidia-ml-py msgspec
	$(BIN)/python benchmarks/breakdown_shares.py --traceml $(VENV)/traceml
	$(BIN)/python benchmarks/breakdown_advice.py
	$(BIN)/python benchmarks/breakdown_cost.py --steady-heap --device $(DEVICE)

rules-page: setup
	$(BIN)/python scripts/write_rules_page.py

.PHONY: chromium marking-benchmark site-messages transformers-benchmark estimator-benchmark
.PHONY: real-models corpus-score watch-benchmark breakdown-benchmark rules-page chapter-exists
chapter-exists:
	$(if $(NOTEBOOKS),,$(error No notebook starts with "$(CHAPTER)". Give two digits, as in CHAPTER=03))
