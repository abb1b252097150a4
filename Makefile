# The first Python that TensorFlow has wheels for: a system's own python3 is often too old or too new.
SUPPORTED = import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))
PYTHON ?= $(shell for name in python3 python3.13 python3.12 python3.11; do \
	$$name -c '$(SUPPORTED)' 2>/dev/null && echo $$name && break; done)
BIN = .venv/bin
DENO = DENO_NO_UPDATE_CHECK=1 $(BIN)/deno
SERVER ?= 127.0.0.1:8500

# Container images often set this, and each of the tests' many processes would then compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

# Each core runs a worker of its own, from which NumPy's spinning threads would take time.
PYTEST = OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo pytest test test-quick lint conformance bench

.venv/runs: PACKAGE = .
.venv/installed: PACKAGE = .[dev]
.venv/runs .venv/installed: pyproject.toml constraints.txt
	$(or $(PYTHON),$(error Roadcraft needs Python 3.11 to 3.13; install one, or give PYTHON=PATH)) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e "$(PACKAGE)"
	touch .venv/runs $@

demo: .venv/runs
	$(BIN)/python -m pipeline.demo

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(DENO) fmt --check
	$(DENO) lint
	$(DENO) check

pytest: .venv/installed
	$(PYTEST)

test: lint pytest

test-quick: .venv/installed
	$(PYTEST) -m "not slow"

# The API tests against a running server, such as `docker compose up serving`.
conformance: .venv/installed
	$(BIN)/pytest tests/serving/test_conformance.py --server=$(SERVER) --rest_server=$(REST_SERVER)

bench: .venv/installed
	$(BIN)/python -m benchmarks $(FLAGS)
