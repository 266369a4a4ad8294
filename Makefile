# Each target sets up what it needs in .venv, given only Python 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
MINUTES ?= 30
BIN := $(VENV)/bin

PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal
SWEEP := tests/distributions/test_every_distribution.py
SAMPLERS := $(addprefix tests/inference/,test_optimised.py kernels particles/test_smc.py \
	sampling/test_reparameterize.py sampling/test_vectorised.py)

.PHONY: example test test-slow test-xla sweep fuzz notebooks docs lint benchmark gpu gpu-report

example: $(VENV)/.installed
	$(BIN)/python examples/eight_schools.py

test: $(VENV)/.installed-test
	$(PYTEST) --ignore $(SWEEP) -m "not slow"

test-slow: $(VENV)/.installed-test
	$(PYTEST) -m "slow and not usual_compiler"
	$(PYTEST) -m usual_compiler

# A GPU gets XLA's code, so the samplers' statistical tests run under that compiler too. The
# calibration of the transports and the test of two processes run once, in `test-slow`.
test-xla: $(VENV)/.installed-test
	$(PYTEST) --compiler xla -m "not usual_compiler" -k "not calibrated and not two_processes" $(SAMPLERS)

sweep: $(VENV)/.installed-test
	$(PYTEST) $(SWEEP)

fuzz: $(VENV)/.installed-test
	PYTHONPATH=tests $(BIN)/python -m generated.fuzz --minutes $(MINUTES) $(OPTIONS)

notebooks: $(VENV)/.installed-notebooks
	PATH="$(abspath $(BIN)):$$PATH" python examples/run_notebooks.py $(OPTIONS)

docs: $(VENV)/.installed-docs
	$(BIN)/sphinx-build -q -E --fail-on-warning -c docs -d build/doctrees . build/site

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy -p probprim

benchmark: $(VENV)/.installed-peers
	$(BIN)/python benchmarks/speed.py --posteriordb "$(POSTERIORDB)" $(OPTIONS)

# It runs in the Python that is given, since that is where JAX can see the GPU.
gpu:
	PYTHONPATH="$(CURDIR)" $(PYTHON) benchmarks/gpu.py $(OPTIONS)

gpu-report: $(VENV)/.installed-gpu-report
	JAX_PLATFORMS=cpu $(BIN)/python benchmarks/compiled_for_gpu.py $(OPTIONS)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
