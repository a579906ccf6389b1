PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
PYTEST_ARGS ?= -n 2
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
GPU_SITE := .venv-gpu
GPU_PYTHON := PYTHONPATH=$(CURDIR)/$(GPU_SITE)$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON)
TENSOR_TESTS := $(wildcard tests/backends/cuda/test_inline_ptx.py tests/backends/cuda/test_tensor*.py)
GPU_SECONDS ?= 540
GPU_TESTS := tests/backends/cuda tests/backends/test_contract.py $(wildcard tests/backends/export/test_cuda*.py)

# The install is a tree of links to these files, which lets mypy and editors resolve `loopwright`.
SOURCES := $(sort $(shell find api backends codegen common ir kernels search transforms -type f ! -name '*.pyc' ! -name '.*'))
INSTALLED := $(CURDIR) $(SOURCES)

.PHONY: demo test test-all test-fast test-lowest gpu-check lint format install clean

demo: install
	$(BIN)/loopwright tune dg-diff --device native --time-limit 60

test: install
	$(BIN)/python -m pytest $(PYTEST_ARGS)

test-all: install
	$(BIN)/python -m pytest --all $(PYTEST_ARGS)

test-fast: install
	$(BIN)/python -m pytest --fast $(PYTEST_ARGS)

test-lowest: build/lowest.txt
	$(MAKE) test VENV=.venv-lowest CONSTRAINTS=$<

build/lowest.txt: pyproject.toml
	@mkdir -p build
	grep -v '^cuda12 ' $< | grep -oE '"[A-Za-z0-9_-]+>=[0-9.]+' | sed 's/"//; s/>=/==/' | sort -u > $@

# Uses the PyTorch and CuPy that $(PYTHON) has, if any, and installs neither pyopencl nor PoCL.
# The benchmark has what the tests leave of GPU_SECONDS. The rest of 10 minutes is for the install and a row that overruns.
gpu-check: $(GPU_SITE)/dependencies.stamp
	@rm -rf build/lib $(GPU_SITE)/loopwright*
	@$(GPU_PYTHON) -m pip install --quiet --disable-pip-version-check --no-deps --no-build-isolation --upgrade --target $(GPU_SITE) .
	@$(GPU_PYTHON) -m loopwright dump axpy --device cuda:0 >/dev/null  # Says what is missing, where tests would skip.
	end=$$(($$(date +%s) + $(GPU_SECONDS))) && \
	$(GPU_PYTHON) -m pytest -q -n 8 -m gpu $(TENSOR_TESTS) && \
	$(GPU_PYTHON) -m pytest -q -n 8 -m gpu $(addprefix --ignore=,$(TENSOR_TESTS)) $(GPU_TESTS) && \
	$(GPU_PYTHON) benchmarks/gpu.py --within $$((end - $$(date +%s))) $(GPU_ARGS)

$(GPU_SITE)/dependencies.stamp: pyproject.toml constraints.txt
	@$(PYTHON) .ci/gpu_packages.py $(GPU_SITE)
	@touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH="$$(echo build/__editable__.loopwright-*)" $(BIN)/mypy -p loopwright

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

install: $(VENV)/dependencies.stamp
	@if ! echo '$(INSTALLED)' | cmp -s - build/sources.stamp || [ $< -nt build/sources.stamp ]; then \
		echo "Linking the sources into $(VENV)"; \
		rm -rf build/__editable__.loopwright-* && \
		$(PIP) --no-deps --no-build-isolation --config-settings editable_mode=strict --editable . && \
		echo '$(INSTALLED)' > build/sources.stamp; \
	fi

$(VENV)/dependencies.stamp: pyproject.toml $(CONSTRAINTS) | $(BIN)/pip
	@echo "Installing dependencies into $(VENV)"
	@$(PIP) --constraint $(CONSTRAINTS) --config-settings editable_mode=strict --editable '.[check,cuda,dev,notebook]'
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Loopwright needs Python 3.11 or later. Name one with: make PYTHON=python3.12"; exit 1; }
	@$(PYTHON) -m venv $(VENV) || \
		{ echo "On Debian and Ubuntu, install venv with: sudo apt-get install -y python3-venv"; exit 1; }
	@$(PIP) 'pip>=23.1'

clean:
	rm -rf build dist loopwright.egg-info .mypy_cache .pytest_cache .ruff_cache
