PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
SITE = $(shell $(BIN)/python -c 'import site; print(site.getsitepackages()[0])')
FOLDERS := kernels offload experiments app

.PHONY: demo test test-slow lint nano setup clean

demo: setup
	rm -rf out/demo
	$(BIN)/kimi-k3 ablate --top_k 1,2,4,8,16 --max_tokens 16000 --out out/demo

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow'

test-slow: $(VENV)/.clients
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow

# mypy and import-linter do not follow the editable install's mapping, so they get the tree as it is installed.
# `python -S` keeps that mapping from hiding the tree.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/tree && mkdir -p build/tree && cp -R kimi_k3 pyproject.toml build/tree && cp -R $(FOLDERS) build/tree/kimi_k3
	cd build/tree && $(BIN)/mypy --cache-dir ../mypy kimi_k3
	cd build/tree && PYTHONPATH=$(SITE) $(BIN)/python -S $(BIN)/lint-imports --no-cache

# Rebuilds the corpus (on Debian 12) and trains k3-nano again, into out/nano. Needs a GPU; see docs/k3-nano.md.
nano: setup
	$(BIN)/python -c 'from kimi_k3.experiments.nano.corpus import build_corpus; build_corpus("out/corpus", "out/debs")'
	$(BIN)/python -c 'from kimi_k3.experiments.nano.train import train; train("out/corpus", "out/nano")'

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml $(wildcard kernels/native/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev,eval,serve,train]'
	touch $@

$(VENV)/.clients: $(VENV)/.installed
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[clients,dev,eval,serve,train]'
	touch $@

clean:
	rm -rf $(VENV) build dist out
