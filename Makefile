PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
INSTALLED_FOR_TESTS := .venv/.installed-for-tests

.PHONY: demo test lint install

demo: $(INSTALLED)
	$(BIN)/farflung compare ddp diloco sparta demo powersgd --strategy.h 20 --max-steps 400 --val-interval 20 \
		--val-nodes 0 --bandwidth 100Mbit --latency 5ms --out runs/demo

# Idle OpenMP threads would spin on the core that the other test process needs. The tests start many
# interpreters, and where bytecode is not written by itself, each would compile the package anew.
test: lint
	$(BIN)/python -m compileall -q src
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: $(INSTALLED_FOR_TESTS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

$(INSTALLED_FOR_TESTS): $(INSTALLED)
	$(BIN)/pip install --quiet --editable '.[dev,datasets,tensorboard,timm,transformers,wandb]'
	touch $@
