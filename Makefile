PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

# The tests start `berth` hundreds of times. Without its bytecode, each start would compile it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: chromium demo test test-quick test-ray test-node test-torchrun bench lint

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY) chromium
	$(BIN)/pytest --numprocesses=3 --dist=loadfile --no-loadscope-reorder

test-quick: $(READY)
	$(BIN)/pytest --numprocesses=2 --dist=worksteal -m "not live"

test-ray: $(READY)
	$(BIN)/python -m tests.ray

test-node: $(READY)
	$(BIN)/python -m tests.node

# The dashboard's tests and its benchmark drive a real browser. Without one they skip, unless BERTH_REQUIRE_LIVE=1.
APT := $(if $(filter 0,$(shell id -u)),,sudo) apt-get --quiet --quiet

chromium:
	command -v chromium || ! command -v apt-get || { $(APT) update && $(APT) install --no-install-recommends chromium fonts-dejavu-core; }

# PyTorch is large, so it has an environment of its own that every checkout shares.
TORCH ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/berth/torch-2.13.0

test-torchrun: $(READY) $(TORCH)/bin/torchrun
	BERTH_TORCH_BIN=$(TORCH)/bin $(BIN)/pytest tests/torchrun

$(TORCH)/bin/torchrun:
	$(PYTHON) -m venv $(TORCH)
	$(TORCH)/bin/pip install --quiet torch==2.13.0

bench: $(READY) chromium
	$(BIN)/python -m benchmarks.subblocks
	$(BIN)/python -m benchmarks.links
	$(BIN)/python -m benchmarks.weeks
	$(BIN)/python -m benchmarks.dates
	$(BIN)/python -m benchmarks.plan_speed
	$(BIN)/python -m benchmarks.plan_dump
	$(BIN)/python -m benchmarks.engine_speed
	$(BIN)/python -m benchmarks.busy_changes
	$(BIN)/python -m benchmarks.busy_queue
	$(BIN)/python -m benchmarks.live_speed
	$(BIN)/python -m benchmarks.live_claims
	$(BIN)/python -m benchmarks.live_churn
	$(BIN)/python -m benchmarks.history
	$(BIN)/python -m benchmarks.dashboard
	$(BIN)/python -m benchmarks.live_estimates
	$(BIN)/python -m benchmarks.submit_speed
	$(BIN)/python -m benchmarks.ray_memory

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
