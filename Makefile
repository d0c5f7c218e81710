PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint gpu-check

demo: .venv/runtime
	rm -rf runs/demo
	$(BIN)/python train.py --config demo --out runs/demo
	$(BIN)/python sample.py runs/demo "The return statement" --seed 0 --verify
	$(BIN)/python inspect_attention.py runs/demo
	$(BIN)/python inspect_attention.py runs/demo "A class is defined by a class statement" --head 0.1 --out runs/demo/attention.png
	$(BIN)/python inspect_attention.py runs/demo "A class is defined by a class statement" --out runs/demo/attention.html

test: .venv/dev
	$(BIN)/python -m pytest

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# On the Python at hand: a rented GPU machine has its own torch, and often no network.
gpu-check:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('gpu-check needs a CUDA device')"
	$(PYTHON) -m pytest -q tests/test_cuda.py
	$(PYTHON) -m benchmarks.gpu $(CORPUS)

.venv/runtime: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt -e .
	touch $@

.venv/dev: .venv/runtime
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@
