PYTHON ?= $(firstword $(shell command -v python$$(cat .python-version)) python3)
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

.PHONY: install search test test-unit test-slow lint

install: $(VENV)/.installed

search: install
	$(VENV)/bin/mlflow run . -e search --env-manager local -P data=digits

test: $(VENV)/.installed-dev
	$(VENV)/bin/pytest -n 2 --dist loadgroup -m "not slow"

test-slow: $(VENV)/.installed-dev
	$(VENV)/bin/pytest -n 2 --dist loadgroup -m slow

test-unit: $(VENV)/.installed-dev
	$(VENV)/bin/pytest -n 2 tests/unit

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-logo

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.installed
