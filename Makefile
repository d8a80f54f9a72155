PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet $(PIP_FLAGS) --constraint constraints.txt

.PHONY: demo test lint benchmark llama-cpp ollama

demo: .venv/base
	$(BIN)/luthier train examples/orders.jsonl

test: .venv/dev
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The GGUF tests compare with real llama.cpp and Ollama, and are skipped without them.
llama-cpp: .tools/llama.cpp
ollama: .tools/ollama

.tools/%:
	@command -v micromamba >/dev/null || { echo "Installing $* needs micromamba on the PATH: see https://mamba.readthedocs.io" >&2; exit 1; }
	micromamba create -y -q -p $@ -c conda-forge '$*=*=cpu*' || { rm -rf $@; exit 1; }

# make benchmark MATHS=gsm8k.jsonl SHORT=banking77.csv
benchmark: .venv/dev
	$(BIN)/python -m benchmarks.training --maths $(MATHS) --short $(SHORT)

.venv/base: pyproject.toml setup.py constraints.txt $(wildcard src/luthier/kernels/cpu/*.[ch])
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) 'pip>=25.1'
	$(PIP) torch
	$(PIP) --editable .
	touch $@

.venv/dev: .venv/base
	$(PIP) --editable '.[all]' --group dev
	touch $@
