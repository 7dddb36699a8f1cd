PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
INSTALLED := .venv/installed
# For the benchmarks: CoNSeP as it unpacks, and a run of hovernet_lite on it, which is trained if missing.
CONSEP ?= CoNSeP
RUN ?= runs/consep
PEERS := benchmarks/.venv

.PHONY: check-python install demo test lint format image-check bench bench-commands

install: $(INSTALLED)

check-python:
	@$(PYTHON) --version 2>/dev/null | grep -qF 'Python $(PYTHON_VERSION).' || { \
	    echo "nuclinoise needs Python $(PYTHON_VERSION), and '$(PYTHON)' is missing or another version." >&2; \
	    echo "Install it with 'uv python install $(PYTHON_VERSION)' or from https://www.python.org/downloads/," >&2; \
	    echo "or give its path: make PYTHON=/path/to/python$(PYTHON_VERSION)" >&2; \
	    exit 1; }

$(INSTALLED): pyproject.toml requirements-dev.txt .python-version
	@$(MAKE) --no-print-directory check-python
	$(BIN)/python --version 2>/dev/null | grep -qF 'Python $(PYTHON_VERSION).' || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

demo: $(INSTALLED)
	$(BIN)/nuclinoise demo --overwrite

test: lint
	$(BIN)/pytest

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy docker/entrypoint.py
	$(BIN)/hadolint Dockerfile
	$(BIN)/lint-imports

image-check: $(INSTALLED)
	docker/check_with_buildah.sh

bench: $(INSTALLED) $(PEERS)/installed | $(RUN)/metrics.json
	$(BIN)/python benchmarks/speed.py "$(CONSEP)" $(RUN) --stardist $(PEERS)/bin/python $(OPTIONS)

bench-commands: $(INSTALLED) | $(RUN)/metrics.json
	$(BIN)/python benchmarks/commands.py "$(CONSEP)" $(RUN) --work build/bench $(OPTIONS)

$(PEERS)/installed: benchmarks/requirements.txt .python-version | $(INSTALLED)
	$(BIN)/python -m venv --clear $(PEERS)
	$(PEERS)/bin/pip install --quiet --requirement $<
	touch $@

$(RUN)/metrics.json: | $(INSTALLED)
	$(BIN)/nuclinoise train hovernet_lite --data "$(CONSEP)" --out $(RUN)

format: $(INSTALLED)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
