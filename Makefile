PYTHON ?= python3
BIN := .venv/bin
# pip compiles no bytecode below, so Python must keep that of the modules it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs

demo: .venv/installed
	$(BIN)/python -m pyro_localw2.problems.demo

test: .venv/installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/docs-installed
	$(BIN)/python -m mkdocs build

# torch is pinned here, for development only; the package itself admits a range.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile torch==2.13.0
	$(BIN)/pip install --quiet --no-compile --editable ".[dev,tutorials,sbml,petab,nonmem]"
	touch $@

.venv/docs-installed: .venv/installed
	$(BIN)/pip install --quiet --no-compile --editable ".[docs]"
	touch $@
