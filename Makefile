PYTHON ?= python3
BIN := .venv/bin
# gpu-check also runs from a bare checkout, with whatever Python already has torch.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

.PHONY: install demo test test-weights lint bench gpu-check

install: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/fstore demo

test: install
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest

test-weights: install
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest -m weights

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

gpu-check:
	HF_HUB_OFFLINE=1 $(GPU_PYTHON) -m benchmarks.gpu_check $(ARGS)
