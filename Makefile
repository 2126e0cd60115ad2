# Each target sets up what it needs in $(VENV). To choose the interpreter: make test PYTHON=python3.12
VENV ?= .venv
PYTHON ?= $(shell for python in python3 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo $$python && break; done)
SITE ?= site
BIN := $(VENV)/bin
# On the CPU, and with no call to a cloud metadata address.
ON_CPU := JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1
COMPILERS := PYTHONPATH="$(abspath $(VENV))/tpu-compiler:$(abspath $(VENV))/gpu-compiler"
# Most of the tests' time is compilation, which uses one core.
PARALLEL ?= -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: quickstart install install-dev test test-quick test-gpu-programs lint docs format

quickstart: install
	@mkdir -p runs
	$(ON_CPU) $(BIN)/adaroll train tiny --workdir "$$(mktemp -d runs/tiny-XXXX)"

install: $(VENV)/.installed

install-dev: $(VENV)/.installed-dev

test: $(VENV)/.installed-dev $(VENV)/tpu-compiler $(VENV)/gpu-compiler
	$(ON_CPU) $(COMPILERS) $(BIN)/python -m pytest $(PARALLEL)

test-gpu-programs: $(VENV)/.installed-dev $(VENV)/gpu-compiler
	$(ON_CPU) $(COMPILERS) $(BIN)/python -m pytest tests/devices/test_absent_gpu.py

test-quick: $(VENV)/.installed-dev
	$(ON_CPU) $(BIN)/python -m pytest $(PARALLEL) -m "not slow"

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-dev
	$(BIN)/mkdocs build --site-dir $(SITE)

format: $(VENV)/.installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "Python 3.11 or later is needed: set PYTHON to one" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	@touch $@ $(VENV)/.installed

# For the test of `adaroll plan`, which skips without it: not every platform or package mirror has
# it. It is kept off the environment's own path, where every other command would look for a TPU.
$(VENV)/tpu-compiler: | $(VENV)/.installed-dev
	$(BIN)/pip install --quiet --no-deps --target $@ \
		"$$(sed -n '/^Requires-Dist: libtpu/{s/^[^ ]* //;s/;.*//;p;q;}' $(VENV)/lib/*/site-packages/jax-*/METADATA)" \
		|| echo "libtpu could not be installed, so nothing will be compiled for a TPU" >&2

# Likewise for a GPU. Compiling needs none of CUDA's libraries, which are several gigabytes.
$(VENV)/gpu-compiler: | $(VENV)/.installed-dev
	version=$$(sed -n 's/^Version: //p' $(VENV)/lib/*/site-packages/jaxlib-*/METADATA); \
	$(BIN)/pip install --quiet --no-deps --target $@ nvidia-cuda-nvcc-cu12 \
		"jax-cuda12-plugin==$$version" "jax-cuda12-pjrt==$$version" \
		|| echo "JAX's CUDA plugin could not be installed, so nothing will be compiled for a GPU" >&2
