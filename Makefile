# Every target sets up what it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Compiling every module of torch and the rest takes minutes, so each is compiled when it is first imported.
unexport PYTHONDONTWRITEBYTECODE
PIP := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
TRACE := $(BIN)/mechuq run --model HuggingFaceTB/SmolLM2-135M-Instruct --limit 200
TRACED = runs/shortcuts-$(notdir $(DATA))
LENS_3 := $(VENV)/transformer-lens-3
# The models in tests are tiny, so a process for each core is faster than threads.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4

.PHONY: install demo test test-lens-4 test-lens-3 test-manual lint format docs notebooks study figures detector detector-controls drills benchmarks benchmark-gpu

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable ".[dev]"
	touch $@

# TransformerLens 3.9 lies beside the environment, and comes first on the path of its own tests.
$(LENS_3)/.installed: $(VENV)/.installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(LENS_3) "transformer-lens==3.9.*" better-abc
	touch $@

demo: install
	$(BIN)/mechuq demo

# Lint, the manual's build and TransformerLens 3.9 take one core each, so they run beside the main tests.
test: $(LENS_3)/.installed
	$(MAKE) --jobs 2 lint test-lens-4 test-lens-3 docs

test-lens-4: install
	$(PYTEST)

# Only what touches TransformerLens itself. The slowest comparisons take just its HookedTransformers here, since
# tests/model and tests/engine check each of its bridges. `make drills` runs them on those too.
TEST_LENS_3 := PYTHONPATH=$(LENS_3) $(PYTEST) -m "not hub" tests/model tests/hooks tests/engine/test_forward.py tests/flue \
	tests/dud tests/patching/test_patch.py tests/patching/test_sweeps.py::test_every_site_equals_the_plain_loop
test-lens-3: $(LENS_3)/.installed
	$(TEST_LENS_3) -n 0 -k "hooked or granite or not (test_tracer or test_sweeps or test_identity or test_other_additive)"

# MANUAL is another checkout, whose pages and notebooks then run against this code.
test-manual: install
	MECHUQ_MANUAL="$(or $(MANUAL),.)" $(PYTEST) tests/manual

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: install
	$(BIN)/mkdocs build --strict

notebooks: install
	$(BIN)/python studies/fetch_data.py
	MECHUQ_DATA="$(CURDIR)/studies/data" $(BIN)/python notebooks/execute.py

# OPTIONS are those of `mechuq study`, such as --dry-run.
study: install
	$(BIN)/python studies/fetch_data.py
	$(BIN)/python studies/half_known.py studies/data
	$(BIN)/mechuq study studies/replication.toml --figures figures $(OPTIONS)

figures: install
	$(BIN)/mechuq redraw figures

# DATA is a folder of the labelled sets, as training/README.md lays it out.
detector: install
	$(BIN)/python -m training.readings "$(DATA)"
	$(BIN)/python -m training.ship "$(DATA)"

# The controls that the detector does not depend on.
detector-controls: detector
	$(BIN)/python -m training.results "$(DATA)"
	$(BIN)/python -m training.evidence "$(DATA)"
	$(BIN)/python -m training.rivals "$(DATA)"

drills: $(LENS_3)/.installed
	$(BIN)/pytest -q drills
	$(TEST_LENS_3)

# With DATA=<a question file>, it also runs the model on that, to show what each shortcut loses.
benchmarks: install
	$(PIP) --editable ".[benchmarks]"
	$(BIN)/python -m benchmarks.calls
	$(BIN)/python -m benchmarks.tracing
	$(BIN)/python -m benchmarks.tracing_rivals
	$(BIN)/python -m benchmarks.families
	$(BIN)/python -m benchmarks.precision
	$(BIN)/python -m benchmarks.fingerprint
	$(BIN)/python -m benchmarks.detector_cost
	if [ -d studies/data/ioi ]; then $(BIN)/python -m benchmarks.patching studies/data; fi
	$(BIN)/python -m benchmarks.evaluation
	$(BIN)/python -m benchmarks.growth
ifdef DATA
	$(TRACE) --data "$(DATA)" --out "$(TRACED)" --dtype float32 --methods dud,dud_answer,dud_gradient
	$(TRACE) --data "$(TRACED)" --out "$(TRACED)-half" --dtype bfloat16 --methods dud
	$(BIN)/python -m benchmarks.shortcuts "$(TRACED)" --half "$(TRACED)-half"
endif

# Exact tracing on Llama-3.1-8B's shape, and the hours of the DUD paper's study. OPTIONS=--tiny tries it without a GPU.
benchmark-gpu: install
	$(BIN)/python -m benchmarks.gpu $(OPTIONS)
