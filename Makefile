PYTHON ?= python3
TORCH ?= 2.13.0
TRITON ?= 3.6.0
JOBS ?= 2
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: run test lint docs dist

run: .venv/.run
	$(BIN)/ranvier classify $(ARGS)

test: lint
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n $(JOBS) --dist worksteal $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.run
	$(BIN)/python docs/make_api.py

dist: .venv/.dev
	$(BIN)/python -m build

# On Linux the default torch comes with gigabytes of CUDA, so a machine with no NVIDIA card gets the CPU build: from
# pip's own sources if they have it, or else through uv, which knows where PyTorch publishes it.
.venv/.torch:
	$(PYTHON) -m venv .venv
	@echo "Installing torch into .venv"
	@if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1 && ! $(BIN)/python -c 'import torch' 2>/dev/null; then \
		$(PIP) 'torch==$(TORCH)+cpu' 2>/dev/null \
		|| { $(PIP) uv && $(BIN)/uv pip install --quiet --python $(BIN)/python --torch-backend cpu 'torch==$(TORCH)'; } \
		|| echo "Found no CPU build of torch, so the default build will be installed"; \
	fi
	@touch $@

.venv/.run: .venv/.torch pyproject.toml
	$(PIP) --editable '.[recipes]'
	@touch $@

# A GPU build of torch brings its own Triton. Beside a CPU build, the tests interpret and compile with this one.
.venv/.dev: .venv/.run tests/hosts.txt
	@[ "$$(uname)" != Linux ] || $(BIN)/python -c 'import triton' 2>/dev/null || $(PIP) 'triton==$(TRITON)'
	$(PIP) --editable '.[dev]'
	$(PIP) --no-deps --requirement tests/hosts.txt
	@touch $@
