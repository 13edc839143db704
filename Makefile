PYTHON ?= python3
BIN := .venv/bin
# gpu-check also runs from a bare checkout, with whatever Python already has torch.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
PYTEST := PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest

.PHONY: install demo test test-fast test-weights conformance lint docs bench gpu-wheels gpu-check

install: .venv/installed

# The product alone, which is all that the demo needs.
.venv/product: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	touch .venv/product $@

demo: .venv/product
	$(BIN)/fstore demo

test: install
	$(PYTEST) --numprocesses auto --maxprocesses 8 --dist loadfile

test-fast: install
	$(PYTEST) --numprocesses auto --maxprocesses 8 --dist loadfile -m "not slow"

test-weights: install
	$(PYTEST) -m weights --timeout 0

conformance: install
	$(BIN)/python -m tests.conformance $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: install
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict --quiet

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

gpu-wheels: install
	$(BIN)/python -m benchmarks.gpu_wheels $(ARGS)

# Wheels that were carried here are installed inside the checkout, and leave the machine's Python as it is.
WHEELS := $(wildcard wheels/*.whl)

build/site: $(WHEELS)
	rm -rf $@
	$(GPU_PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --target $@ $(WHEELS)

gpu-check: $(if $(wildcard $(BIN)/python),,$(if $(WHEELS),build/site))
	HF_HUB_OFFLINE=1 PYTHONPATH="$(CURDIR):$(abspath build/site)" $(GPU_PYTHON) -m benchmarks.gpu_check $(ARGS)
