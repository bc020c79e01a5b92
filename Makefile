# `make test` and `make bench` set everything up in .venv. To use an environment that already has
# torch and the build tools, name its interpreter: make test PYTHON=python3
PYTHON ?= .venv/bin/python
RESULTS ?= results
CALLS ?= 100000
# A development build is for this machine's processor and GPUs alone, or an H100 if it has none.
export PYOPS_BUILD_ISA ?= native
export TORCH_CUDA_ARCH_LIST ?= $(if $(shell python3 csrc/visible_gpus.py),,9.0)

TOOLS = $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('scripts'))")
CXX_SOURCES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
ENVIRONMENT = $(if $(filter .venv/%,$(PYTHON)),.venv/installed)

# Two processes share the cores, so idle threads must not spin.
TWO_WORKERS = -n 2 --dist worksteal -p no:benchmark
PASSIVE = OMP_WAIT_POLICY=passive

.PHONY: install test test-slow test-instruction-sets test-sanitizers test-aarch64 fuzz
.PHONY: bench tables docs wheel wheel-check lint format gpu-check

install: $(ENVIRONMENT)
	$(PYTHON) setup.py --quiet build_ext --inplace

# The dependency group holds the build's own needs, so the second step can keep its objects.
.venv/installed: pyproject.toml
	python3 -m venv .venv
	$(PYTHON) -m pip install --quiet "pip>=25.1"
	$(PYTHON) -m pip install --quiet --no-compile --group dev
	$(PYTHON) -m pip install --quiet --no-compile --no-build-isolation --editable ".[test]"
	$(PYTHON) -m pip install --quiet --no-deps mmpose==1.3.2  # Only its decoders, as oracles.
	$(PYTHON) -m pip install --quiet --no-deps ultralytics==8.4.190  # Its OpenCV clashes with ours.
	touch $@

test: install
	$(PASSIVE) $(PYTHON) -m pytest $(TWO_WORKERS) $(ARGS)

test-slow: install
	$(PASSIVE) $(PYTHON) -m pytest $(TWO_WORKERS) -m slow $(ARGS)

test-instruction-sets:
	$(MAKE) install PYOPS_BUILD_ISA=all
	$(PASSIVE) $(PYTHON) -m tests.instruction_sets $(TWO_WORKERS) tests/ops tests/fuzz $(ARGS)

test-sanitizers: install
	$(PYTHON) -m tests.sanitizers $(TWO_WORKERS) tests/ops tests/fuzz $(ARGS)

# Tests that name their backends are about torch or memory, and some need a native compiler.
test-aarch64: $(ENVIRONMENT)
	PYTHON=$(PYTHON) tools/test_aarch64.sh build/aarch64 \
		--backend=cpu -m "not backends" tests/ops tests/fuzz $(ARGS)

fuzz: install
	PYOPS_FUZZ=$(CALLS) $(PYTHON) -m tests.sanitizers $(TWO_WORKERS) tests/fuzz $(ARGS)

wheel: $(ENVIRONMENT)
	$(PYTHON) tools/build_wheels.py $(PYTHONS)

wheel-check: $(ENVIRONMENT)
	$(PYTHON) tools/wheel_check.py $(ARGS)

bench: install
	$(PYTHON) -m pyops bench --output "$(RESULTS)" $(ARGS)

# Writes the docs' tables from the runs in bench/results.
tables: $(ENVIRONMENT)
	$(PYTHON) bench/tables.py

# Builds the manual as a site, in build/site. It needs only the `docs` dependency group.
docs: $(ENVIRONMENT)
	$(PYTHON) tools/build_docs.py

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(TOOLS)/lint-imports --no-cache
	@$(TOOLS)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(ENVIRONMENT)
	$(PYTHON) -m ruff check --fix --exit-zero .
	$(PYTHON) -m ruff format .
	@$(TOOLS)/clang-format -i $(CXX_SOURCES)

# Installs nothing, so that it runs offline: it uses .venv if there is one, and else python3.
gpu-check:
	$(if $(shell command -v $(PYTHON)),$(PYTHON),python3) tools/gpu_check.py "$(RESULTS)" $(LIMIT)
