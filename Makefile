# Every target sets up what it needs in .venv. None needs a system MPI, and only the cluster
# suite and some benchmarks need root.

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
PROGRAMS_ENV := .venv-programs

# The pins were resolved for Python 3.11. Older Pythons can't install them, and take what fits.
PINS := $(shell $(PYTHON) -c "import sys; print('-c constraints.txt' * (sys.version_info >= (3, 11)))")
UV := $(BIN)/uv pip install --quiet
INSTALL := $(UV) $(PINS) --python
# uv reads none of pip's settings. These two say where a site keeps its packages.
export UV_FIND_LINKS ?= $(shell echo $$PIP_FIND_LINKS | tr ' ' ,)
export UV_DEFAULT_INDEX ?= $(PIP_INDEX_URL)
# uv compiles nothing, so Python must keep what it compiles, or every process would start slowly.
unexport PYTHONDONTWRITEBYTECODE

# Runs the tests that have the markers $(2), in the environment $(1). QUICK=1 leaves out the slow.
pytest = $(1)/bin/python -m pytest --junitxml=build/$@.xml \
	$(if $(2),-m "($(2))$(if $(QUICK), and not slow)") $(PYTEST_ARGS)
# Each of these processes has a service of its own. A file's tests stay together, and in order.
ON_ALL_CORES := --numprocesses auto --maxprocesses 4 --dist loadfile

# The longest come first, so that the last ones end together.
SUITES := test-faults test-cluster test-frameworks test-horovod test-programs test-forks test-others \
	chaos test-install

.PHONY: $(SUITES) demo test test-all test-suites test-timed test-pipelines environments
.PHONY: test-services test-triton test-old-keras test-kubernetes fuzz lint bench bench-gpu docs

demo: $(VENV)/.has-demo
	$(BIN)/dsrun -np 2 --mpi --network-interface lo compute $(VENV)/demo.json \
		-- $(BIN)/python examples/train_digits.py

test: $(VENV)/.has-dev $(MPICH_VENV)/.has-mpich
	$(call pytest,$(VENV)) $(ON_ALL_CORES)

# Needs root and micromamba, as test-cluster and test-horovod do.
test-all:
	$(MAKE) test
	$(MAKE) test-suites

# All but `make test`. Three at a time keep two cores busy, since each often waits for a timeout.
test-suites:
	$(MAKE) --jobs 4 environments
	$(MAKE) test-timed
	$(MAKE) --jobs 3 --keep-going --output-sync=target $(SUITES) FAULTS=$(if $(QUICK),4,8)

environments: $(HOROVOD_ENV)/.has-horovod $(FRAMEWORKS_VENV)/.has-frameworks \
		$(KUBERNETES_FOLDER)/.has-server $(TRITON_FOLDER)/.has-triton $(KERAS_FOLDER)/.has-keras \
		$(MPICH_VENV)/.has-mpich $(DEBIAN_VENV)/.has-python $(INTEL_VENV)/.has-intel \
		$(PROGRAMS_ENV)/.has-programs

test-timed: $(VENV)/.has-dev $(if $(QUICK),,$(PROGRAMS_ENV)/.has-programs)
	$(call pytest,$(VENV),timed) tests/coordinator tests/launch
	$(if $(QUICK),,$(call pytest,$(PROGRAMS_ENV),timed) tests/frameworks/programs)

# Four small suites in one process, so that they share its imports and its service.
test-others: $(VENV)/.has-dev $(MPICH_VENV)/.has-mpich $(TRITON_FOLDER)/.has-triton \
		$(KERAS_FOLDER)/.has-keras $(KUBERNETES_FOLDER)/.has-server
	$(call pytest,$(VENV),(services and not faults) or triton or old_keras or kubernetes)

test-services: $(VENV)/.has-dev $(MPICH_VENV)/.has-mpich
	$(call pytest,$(VENV),services and not faults)

test-faults: $(VENV)/.has-dev $(MPICH_VENV)/.has-mpich
	$(call pytest,$(VENV),faults)

test-forks: $(VENV)/.has-dev
	$(call pytest,$(VENV),forks) tests/frameworks/pytorch tests/frameworks/python tests/client tests/advice

test-frameworks: $(FRAMEWORKS_VENV)/.has-frameworks
	$(call pytest,$(FRAMEWORKS_VENV),frameworks) tests/frameworks

# Needs micromamba.
test-programs: $(PROGRAMS_ENV)/.has-programs
	$(call pytest,$(PROGRAMS_ENV),programs and not timed) tests/frameworks/programs

# Two trainer ranks under random faults. `make chaos FAULTS=10 SEED=3` is a shorter, other run.
FAULTS ?= 100
SEED ?= 0
chaos: $(VENV)/.has-dev
	DSRUN_TEST_FAULTS=$(FAULTS) DSRUN_TEST_SEED=$(SEED) $(call pytest,$(VENV),chaos) -s tests/chaos

# Installs a wheel, the last commit and the skinny package into new environments, and runs each.
test-install: $(VENV)/.has-dev
	$(call pytest,$(VENV),install) tests/test_install.py

# Builds hosts from network namespaces. Run .ci/install-cluster once before.
test-cluster: $(VENV)/.has-dev $(MPICH_VENV)/.has-mpich $(DEBIAN_VENV)/.has-python \
		$(INTEL_VENV)/.has-intel
	$(call pytest,$(VENV),cluster) tests/cluster

# Compares 1,000 random pipelines, through faults, with their local runs. DSRUN_TEST_SEED picks others.
test-pipelines: $(VENV)/.has-dev
	DSRUN_TEST_PIPELINES=1000 $(call pytest,$(VENV),faults) --hypothesis-show-statistics \
		tests/frameworks/tensorflow/plan/test_random_pipelines.py

# The Horovod tests, and those that depend on the versions of Python, TensorFlow, torch or filelock,
# on the oldest releases: Python 3.9, TensorFlow 2.15, torch 2.1, and MPICH alone. Needs micromamba.
BY_VERSION := horovod released net process config/test_ownership.py coordinator/test_metrics.py \
	launch/test_main_job.py
# Of the readers' tests, these rest on a framework's internals, and the others on dsrun's own logic.
BY_INTERNALS := client/loaders/test_data_loader.py frameworks/test_private_names.py frameworks/python \
	$(patsubst %,frameworks/pytorch/test_%.py,dataset elements offload offloaded_streams tensor_codec) \
	$(patsubst %,frameworks/tensorflow/test_%.py,dds errors guarding interleave keras loopback order packing) \
	$(patsubst %,frameworks/tensorflow/plan/test_%.py,explain files helpers python randomness wrong_data)
BY_VERSION += $(if $(QUICK),$(BY_INTERNALS),frameworks client worker/test_isolation.py)
test-horovod: $(HOROVOD_ENV)/.has-horovod
	$(call pytest,$(HOROVOD_ENV),not (ecosystem or programs or faults or triton or old_keras or openmpi)) \
		$(addprefix tests/,$(BY_VERSION))

test-triton: $(VENV)/.has-dev $(TRITON_FOLDER)/.has-triton
	$(call pytest,$(VENV),triton) tests/frameworks/pytorch tests/frameworks/tensorflow/plan

test-old-keras: $(VENV)/.has-dev $(KERAS_FOLDER)/.has-keras
	$(call pytest,$(VENV),old_keras) tests/frameworks/tensorflow/test_keras.py

# Needs micromamba.
test-kubernetes: $(VENV)/.has-dev $(KUBERNETES_FOLDER)/.has-server
	$(call pytest,$(VENV),kubernetes) tests/test_kubernetes.py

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

# Needs root for the tables fallback, links, narrowing, safety, launch and sync. `make bench TABLES="speed faults"` measures only those.
bench: $(VENV)/.has-bench $(FRAMEWORKS_VENV)/.has-frameworks $(HOROVOD_ENV)/.has-horovod \
		$(RAY_FOLDER)/.has-ray
	$(BIN)/python -m compileall -q dsrun
	$(BIN)/python -m benchmarks $(TABLES)

# Uses $(PYTHON) as it is, which needs dsrun, torchvision, and a build of torch for the GPU.
bench-gpu:
	$(PYTHON) -m benchmarks.gpu

docs: $(VENV)/.has-demo
	$(BIN)/python docs/cli_reference.py > docs/cli.md

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check $(PINS) uv

$(VENV)/.has-demo: setup.cfg setup.py constraints.txt | $(BIN)/uv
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
	opencv-python-headless sentencepiece tensorflow-datasets tensorflow-text transformers \
	webdataset
$(FRAMEWORKS_VENV)/.has-frameworks: $(VENV)/.has-dev
	$(BIN)/python -m venv --without-pip $(FRAMEWORKS_VENV)
	$(borrow)
	echo "import sys; sys.modules['mpi4py'] = None" \
		> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/no_mpi.pth"
	$(INSTALL) $(FRAMEWORKS_VENV) $(FRAMEWORKS)
	@touch $@

# Horovod does not build against today's TensorFlow, and conda-forge has it ready-made.
$(HOROVOD_ENV)/.has-horovod: setup.cfg setup.py | $(BIN)/uv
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

# PyPI's torchvision needs torch's CUDA build, of several GB, and conda-forge has one for the CPU.
PROGRAMS := hydra-core==1.3.8 lhotse==1.33.0 mmengine==0.10.7 monai==1.6.2 timm==1.0.32 \
	ultralytics==8.4.190 batchgenerators==0.25.6 fastai==2.8.12 litdata==0.2.78
$(PROGRAMS_ENV)/.has-programs: setup.cfg setup.py | $(BIN)/uv
	test -x $(@D)/bin/python || micromamba create --yes --quiet --prefix "$(abspath $(@D))" \
		--override-channels --channel conda-forge python=3.11 pytorch-cpu=2.13 "torchvision=*=cpu*"
	$(UV) --python $(@D) --no-deps -e .
	$(UV) --python $(@D) $(PROGRAMS) click cloudpickle cramjam cryptography filelock msgspec \
		prometheus-client psutil pytest pytest-timeout rich xxhash
	$(UV) --python $(@D) --reinstall --no-deps opencv-python-headless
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
