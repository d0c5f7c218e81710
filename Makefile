PYTHON ?= python3
REPORT ?= gpu-report.md
BIN := .venv/bin
# The first of runs/demo, runs/demo-2, ... that is free, or that `make demo` made.
DEMO := $(shell d=runs/demo; n=1; \
	while [ -e $$d ] && [ ! -e $$d/.make-demo ]; do n=$$((n + 1)); d=runs/demo-$$n; done; echo $$d)
TWICE := "A cat may look at a class. A cat may look at a class."

.PHONY: demo test lint gpu-check

demo: .venv/runtime
	rm -rf $(DEMO)
	trap 'touch $(DEMO)/.make-demo' EXIT INT; $(BIN)/python train.py --config demo --out $(DEMO)
	$(BIN)/python sample.py $(DEMO) "The return statement" --seed 0 --repetition-penalty 1.15 --verify
	$(BIN)/python inspect_attention.py $(DEMO)
	$(BIN)/python inspect_attention.py $(DEMO) $(TWICE) --head induction --out $(DEMO)/attention.png
	$(BIN)/python inspect_attention.py $(DEMO) $(TWICE) --head induction --out $(DEMO)/attention.html

test: .venv/dev
	$(BIN)/python -m pytest

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# On the Python at hand: a rented GPU machine has its own torch, and often no network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu --report $(REPORT) $(if $(BOOK),--book "$(BOOK)")

.venv/runtime: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt -e .
	touch $@

.venv/dev: .venv/runtime
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@
