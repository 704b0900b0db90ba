PYTHON ?= python3
BIN := .venv/bin

# What a machine with PyTorch and no network is likely to lack. All are pure Python.
BUNDLED := tyro docstring-parser typeguard diffusers importlib-metadata zipp lazy-loader peft pytest-xdist execnet

.PHONY: demo test lint api setup keywords gpu-bundle

demo: .venv/.core
	$(BIN)/wtaflow demo --out runs/demo --overwrite $(FLAGS)

test: .venv/.all
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

api: .venv/.all
	$(BIN)/pdoc wtaflow --docformat google --no-show-source --output-directory build/api

setup: .venv/.all

keywords: .venv/.all
	$(BIN)/python tools/write_keywords.py

gpu-bundle: | $(BIN)/pip
	rm -rf .gpu-bundle
	$(BIN)/pip download --quiet --no-deps --only-binary=:all: --platform any --dest .gpu-bundle $(BUNDLED)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("wtaflow needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	@touch $@

.venv/.all: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[all]'
	@touch $@ .venv/.core
