PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: start install build test lint

# Open the course in JupyterLab. ARGS goes to `trainfit start`.
start: $(INSTALLED)
	$(BIN)/trainfit start $(ARGS)

install: $(INSTALLED)

# Generate the notebooks from course/src and solutions/src.
build: $(INSTALLED)
	$(BIN)/trainfit build $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "trainfit needs Python 3.11 or newer. Name one, as in: make PYTHON=python3.12"; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt --editable ".[dev]"
	touch $@
