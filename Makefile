PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench lock compiled

demo: compiled
	$(BIN)/ckpt demo

test: compiled
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder

# `make bench ONLY="training verify"` runs some of them.
bench: compiled
	$(BIN)/python benchmarks $(ONLY)

# Needs uv.
lock:
	uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-header --no-annotate pyproject.toml -o constraints.txt

# As an installed package is, also where Python is told to write no bytecode.
compiled: .venv/installed
	@$(BIN)/python -m compileall -q ckpttool

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
