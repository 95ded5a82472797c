PYTHON ?= python3
BIN := .venv/bin
# The tools are installed uncompiled, since most of their files are never imported. The rest must be compiled only once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-gpu lint docs benchmark

demo: .venv/installed
	$(BIN)/treadle train classify digits

# These tests expect the CPU's numbers, and the commands would choose a GPU.
test test-quick: export CUDA_VISIBLE_DEVICES =

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not gpu"

test-quick: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not gpu and not slow"

test-gpu: .venv/installed-dev
	$(BIN)/pytest -q -m gpu

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed-docs
	$(BIN)/mkdocs build
	@echo "To read it: $(BIN)/python -m http.server --bind 127.0.0.1 -d build/site"

benchmark: .venv/installed-dev
	$(BIN)/python -m pip install -e '.[peers]'
	$(BIN)/python benchmarks/all.py $(DATA)

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --no-compile -e '.[dev]'
	touch .venv/installed $@

.venv/installed-docs: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --no-compile -e '.[docs]'
	touch .venv/installed $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
