PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: setup demo test test-gpu lint bench constraints

setup: $(VENV)/.installed
	@$(BIN)/python -c "from instar_services.launch.nats_server import find_server; find_server(None, print)"

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c "import sys; sys.version_info >= (3, 11) or sys.exit('Instar needs Python 3.11 or later: set PYTHON=')"
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/instar demo

test: setup
	$(BIN)/pytest -q

test-gpu: setup
	$(BIN)/pytest -q -m gpu

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: setup
	$(BIN)/python benchmarks/addition_vs_trl.py

# Pins what .venv holds. To upgrade: empty the file, remove .venv, and run `make setup constraints`.
constraints:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' | grep -viE '^(nvidia|cuda|triton)' > constraints.txt
