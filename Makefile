# Every target sets up what it needs in .venv. None needs a system MPI, and only the two
# cluster targets need root.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
MPICH_VENV := .venv-mpich
DEBIAN_VENV := .venv-debian

# The pins were resolved for Python 3.11. Older Pythons can't install them, and take what fits.
PINS := $(shell $(PYTHON) -c "import sys; print('-c constraints.txt' * (sys.version_info >= (3, 11)))")
PIP := $(BIN)/python -m pip --disable-pip-version-check
INSTALL := install --quiet $(PINS)

.PHONY: demo test test-pipelines test-cluster test-install lint bench bench-cluster docs

demo: $(VENV)/.has-demo
	$(BIN)/dsrun -np 2 --mpi --network-interface lo compute $(VENV)/demo.json \
		-- $(BIN)/python examples/train_digits.py

test: $(VENV)/.has-dev $(MPICH_VENV)/.has-mpich
	$(BIN)/python -m pytest $(PYTEST_ARGS)

# Installs a wheel and the last commit into new environments, and runs the main job from each.
test-install: $(VENV)/.has-dev
	$(BIN)/python -m pytest -m install tests/test_install.py $(PYTEST_ARGS)

# Builds hosts from network namespaces. Run .ci/install-cluster once before.
test-cluster: $(VENV)/.has-dev $(MPICH_VENV)/.has-mpich $(DEBIAN_VENV)/.has-python
	$(BIN)/python -m pytest -m cluster tests/cluster $(PYTEST_ARGS)

# Compares 2,000 random pipelines with their local runs. DSRUN_TEST_SEED picks other ones.
test-pipelines: $(VENV)/.has-dev
	DSRUN_TEST_PIPELINES=2000 $(BIN)/python -m pytest tests/plan/test_random_pipelines.py $(PYTEST_ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-dev
	$(BIN)/python -m benchmarks

bench-cluster: $(VENV)/.has-dev
	$(BIN)/python -m benchmarks.cluster

docs: $(VENV)/.has-demo
	$(BIN)/python -m dsrun.cli.reference > docs/cli.md

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-demo: setup.cfg constraints.txt | $(BIN)/python
	@echo "Installing dsrun, TensorFlow and Open MPI into $(VENV); the first time takes minutes."
	$(PIP) $(INSTALL) -e ".[openmpi,examples]"
	@touch $@

$(VENV)/.has-dev: $(VENV)/.has-demo
	$(PIP) $(INSTALL) -e ".[dev]"
	@touch $@

define borrow
$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
	> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
endef

# Two MPIs can't share an environment. This one holds only MPICH, and borrows the rest from .venv.
$(MPICH_VENV)/.has-mpich: $(VENV)/.has-demo
	$(BIN)/python -m venv --clear --without-pip $(MPICH_VENV)
	$(PIP) --python $(MPICH_VENV)/bin/python $(INSTALL) --no-deps mpich
	$(borrow)
	@touch $@

# This one holds no MPI, so that mpi4py loads the system's.
$(DEBIAN_VENV)/.has-python: $(VENV)/.has-demo
	$(BIN)/python -m venv --without-pip $(DEBIAN_VENV)
	$(borrow)
	@touch $@
