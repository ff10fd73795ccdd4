import configparser
import subprocess
import sys

from setuptools.config import pyprojecttoml

import dsrun
from tests.support.jobs import ROOT


def test_importing_the_package_loads_no_framework():
    code = "import sys, dsrun, dsrun.compute_worker; dsrun.TfDataServiceConfig; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    loaded = set(done.stdout.split())
    assert "dsrun.config.service_config" in loaded
    assert not loaded & {"tensorflow", "torch", "mpi4py", "horovod", "numpy"}


def test_every_public_name_exists():
    assert [name for name in dsrun.__all__ if not hasattr(dsrun, name)] == []


def test_the_skinny_package_needs_the_same_but_for_tensorflow():
    (whole := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    skinny = pyprojecttoml.load_file(ROOT / "skinny/pyproject.toml")["project"]
    needs = whole["options"]["install_requires"].split()
    others = [need for need in needs if not need.startswith(("tensorflow", "grpcio", "protobuf"))]
    assert skinny["dependencies"] == others
    assert not [need for need in needs if "mpi" in need]
    for name, extra in skinny["optional-dependencies"].items():
        assert extra == whole["options.extras_require"][name].split()
