# Every target sets up what it needs in .venv. None needs a system MPI, and only the two
# cluster targets need root.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
MPICH_VENV := .venv-mpich
DEBIAN_VENV := .venv-debian
FRAMEWORKS_VENV := .venv-frameworks
HOROVOD_ENV := .venv-horovod
TRITON_FOLDER := .venv-triton
KERAS_FOLDER := .venv-keras
RAY_FOLDER := .venv-ray
KUBERNETES_FOLDER := .venv-kubernetes
INTEL_VENV := .venv-intel

# The pins were resolved for Python 3.11. Older Pythons can't install them, and take what fits.
PINS := $(shell $(PYTHON) -c "import sys; print('-c constraints.txt' * (sys.version_info >= (3, 11)))")
UV := $(BIN)/uv pip install --quiet
INSTALL := $(UV) $(PINS) --python
# uv reads none of pip's settings. These two say where a site keeps its packages.
export UV_FIND_LINKS ?= $(PIP_FIND_LINKS)
export UV_DEFAULT_INDEX ?= $(PIP_INDEX_URL)

.PHONY: demo test test-pipelines test-cluster test-install lint bench docs
.PHONY: test-services test-exactness test-faults test-frameworks chaos test-horovod test-triton test-old-keras
.PHONY: test-kubernetes fuzz

demo: $(VENV)/.has-demo
	$(BIN)/dsrun -np 2 --mpi --network-interface lo compute $(VENV)/demo.json \
		-- $(BIN)/python examples/train_digits.py

test: $(VENV)/.has-dev $(MPICH_VENV)/.has-mpich
	$(BIN)/python -m pytest $(PYTEST_ARGS)

test-services: $(VENV)/.has-dev $(MPICH_VENV)/.has-mpich
	$(BIN)/python -m pytest -m "services and not faults" $(PYTEST_ARGS)

EXACTNESS := tests/faults/test_exactness.py tests/frameworks/tensorflow/plan/test_random_pipelines.py
test-exactness: $(VENV)/.has-dev
	$(BIN)/python -m pytest -m faults $(EXACTNESS) $(PYTEST_ARGS)

test-faults: $(VENV)/.has-dev $(MPICH_VENV)/.has-mpich
	$(BIN)/python -m pytest -m "faults and not cluster" $(addprefix --ignore=,$(EXACTNESS)) $(PYTEST_ARGS)

test-frameworks: $(FRAMEWORKS_VENV)/.has-frameworks
	$(FRAMEWORKS_VENV)/bin/python -m pytest -m frameworks tests/frameworks $(PYTEST_ARGS)

# Two trainer ranks under random faults. `make chaos FAULTS=10 SEED=3` is a shorter, other run.
FAULTS ?= 100
SEED ?= 0
chaos: $(VENV)/.has-dev
	DSRUN_TEST_FAULTS=$(FAULTS) DSRUN_TEST_SEED=$(SEED) \
		$(BIN)/python -m pytest -m chaos -s tests/chaos $(PYTEST_ARGS)

# Installs a wheel, the last commit and the skinny package into new environments, and runs each.
test-install: $(VENV)/.has-dev
	$(BIN)/python -m pytest -m install tests/test_install.py $(PYTEST_ARGS)

# Builds hosts from network namespaces. Run .ci/install-cluster once before.
test-cluster: $(VENV)/.has-dev $(MPICH_VENV)/.has-mpich $(DEBIAN_VENV)/.has-python \
		$(INTEL_VENV)/.has-intel
	$(BIN)/python -m pytest -m cluster tests/cluster $(PYTEST_ARGS)

# Compares 1,000 random pipelines, through faults, with their local runs. DSRUN_TEST_SEED picks others.
test-pipelines: $(VENV)/.has-dev
	DSRUN_TEST_PIPELINES=1000 $(BIN)/python -m pytest -m faults --hypothesis-show-statistics \
		tests/frameworks/tensorflow/plan/test_random_pipelines.py $(PYTEST_ARGS)

# The Horovod tests, and those that depend on the versions of Python, TensorFlow or torch, on the
# oldest releases: Python 3.9, TensorFlow 2.15, torch 2.1, and MPICH alone. Needs micromamba.
BY_VERSION := horovod frameworks client released net process worker/test_isolation.py \
	coordinator/test_metrics.py launch/test_main_job.py
test-horovod: $(HOROVOD_ENV)/.has-horovod
	$(HOROVOD_ENV)/bin/python -m pytest -m "not (ecosystem or faults or triton or old_keras or openmpi)" \
		$(addprefix tests/,$(BY_VERSION)) $(PYTEST_ARGS)

test-triton: $(VENV)/.has-dev $(TRITON_FOLDER)/.has-triton
	$(BIN)/python -m pytest -m triton tests/frameworks/pytorch tests/frameworks/tensorflow/plan $(PYTEST_ARGS)

test-old-keras: $(VENV)/.has-dev $(KERAS_FOLDER)/.has-keras
	$(BIN)/python -m pytest -m old_keras tests/frameworks/tensorflow/test_keras.py $(PYTEST_ARGS)

# Needs micromamba.
test-kubernetes: $(VENV)/.has-dev $(KUBERNETES_FOLDER)/.has-server
	$(BIN)/python -m pytest -m kubernetes tests/test_kubernetes.py $(PYTEST_ARGS)

# Fuzzes the parsers for SECONDS, in at most 1 GB and 5 s for each input.
SECONDS ?= 300
fuzz: $(VENV)/.has-dev
	$(INSTALL) $(VENV) atheris
	mkdir -p build/fuzz
	$(BIN)/python -m tests.parsers.fuzz -max_total_time=$(SECONDS) -rss_limit_mb=1024 -timeout=5 \
		-max_len=64 -artifact_prefix=build/ build/fuzz

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs root for the tables links and launch. `make bench TABLES="speed faults"` measures only those.
bench: $(VENV)/.has-bench $(FRAMEWORKS_VENV)/.has-frameworks $(HOROVOD_ENV)/.has-horovod \
		$(RAY_FOLDER)/.has-ray
	$(BIN)/python -m compileall -q dsrun
	$(BIN)/python -m benchmarks $(TABLES)

docs: $(VENV)/.has-demo
	$(BIN)/python -m dsrun.cli.reference > docs/cli.md

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check $(PINS) uv

$(VENV)/.has-demo: setup.cfg constraints.txt | $(BIN)/uv
	@echo "Installing dsrun, TensorFlow and Open MPI into $(VENV); the first time takes minutes."
	$(INSTALL) $(VENV) -e ".[openmpi,examples]"
	@touch $@

$(VENV)/.has-bench: $(VENV)/.has-dev
	$(INSTALL) $(VENV) matplotlib webdataset
	@touch $@

$(VENV)/.has-dev: $(VENV)/.has-demo
	$(INSTALL) $(VENV) -e ".[dev,torch]"
	@touch $@

define borrow
$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
	> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
endef

# Two MPIs can't share an environment. This one holds only MPICH, and borrows the rest from .venv.
$(MPICH_VENV)/.has-mpich: $(VENV)/.has-demo
	$(BIN)/python -m venv --clear --without-pip $(MPICH_VENV)
	$(INSTALL) $(MPICH_VENV) --no-deps mpich
	$(borrow)
	@touch $@

$(INTEL_VENV)/.has-intel: $(VENV)/.has-demo
	$(BIN)/python -m venv --clear --without-pip $(INTEL_VENV)
	$(INSTALL) $(INTEL_VENV) impi_rt
	$(borrow)
	@touch $@

# This one holds no MPI, so that mpi4py loads the system's.
$(DEBIAN_VENV)/.has-python: $(VENV)/.has-demo
	$(BIN)/python -m venv --without-pip $(DEBIAN_VENV)
	$(borrow)
	@touch $@

# Apart from .venv, because TensorFlow imports JAX where it finds it. It has no MPI library, without
# which the borrowed mpi4py would break Lightning, so that is hidden.
FRAMEWORKS := accelerate datasets grain importlib-resources jax lightning lmdb \
	opencv-python-headless sentencepiece tensorflow-datasets tensorflow-text torchdata transformers \
	webdataset
$(FRAMEWORKS_VENV)/.has-frameworks: $(VENV)/.has-dev
	$(BIN)/python -m venv --without-pip $(FRAMEWORKS_VENV)
	$(borrow)
	echo "import sys; sys.modules['mpi4py'] = None" \
		> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/no_mpi.pth"
	$(INSTALL) $(FRAMEWORKS_VENV) $(FRAMEWORKS)
	@touch $@

# Horovod does not build against today's TensorFlow, and conda-forge has it ready-made.
$(HOROVOD_ENV)/.has-horovod: setup.cfg | $(BIN)/uv
	@command -v micromamba > /dev/null || { \
		echo "make test-horovod needs micromamba on PATH: https://mamba.readthedocs.io" >&2; exit 1; }
	test -x $(HOROVOD_ENV)/bin/horovodrun || micromamba create --yes --quiet \
		--prefix "$(abspath $(HOROVOD_ENV))" --override-channels --channel conda-forge \
		python=3.9 horovod=0.28.1 tensorflow-cpu=2.15 pytorch-cpu=2.1 "mpi=*=mpich" \
		click cloudpickle mpi4py pip psutil
	$(UV) --python $(HOROVOD_ENV) --no-deps -e .
	$(UV) --python $(HOROVOD_ENV) "numpy<2" \
		cramjam cryptography filelock hypothesis msgspec pillow prometheus-client pytest \
		pytest-timeout pytest-xdist rich scikit-learn xxhash
	@touch $@

$(KUBERNETES_FOLDER)/.has-server:
	test -x $(@D)/bin/kube-apiserver || micromamba create --yes --quiet --prefix "$(abspath $(@D))" \
		--override-channels --channel conda-forge kubernetes-server kubernetes-client etcd
	@touch $@

# Apart from .venv, so that only its own tests see it.
$(TRITON_FOLDER)/.has-triton: constraints.txt | $(BIN)/uv
	$(INSTALL) $(VENV) --no-deps --upgrade --target $(TRITON_FOLDER) triton
	@touch $@

# Before 3.7, Keras starts an epoch in another method.
$(KERAS_FOLDER)/.has-keras: | $(BIN)/uv
	$(UV) --python $(VENV) --no-deps --upgrade --target $(KERAS_FOLDER) keras==3.6.0
	@touch $@

# Only a benchmark's peer sees it, so its own dependencies may differ from the pins.
$(RAY_FOLDER)/.has-ray: | $(BIN)/uv
	$(UV) --python $(VENV) --upgrade --target $(RAY_FOLDER) "ray[data]==2.61.0"
	@touch $@
