PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
FOLDERS := kernels offload experiments app

.PHONY: demo test lint setup clean

demo: setup
	$(BIN)/kimi-k3 generate --model tests/data/k3-tiny --ids 1,2,3 --max_tokens 32

test: setup
	$(BIN)/pytest

# mypy and import-linter do not follow the editable install's mapping, so they get the tree as it is installed.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/tree && mkdir -p build/tree && cp -R kimi_k3 build/tree && cp -R $(FOLDERS) build/tree/kimi_k3
	cd build/tree && $(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../mypy kimi_k3
	cd build/tree && $(BIN)/lint-imports --config ../../pyproject.toml --no-cache

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml $(wildcard kernels/native/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

clean:
	rm -rf $(VENV) build dist out
