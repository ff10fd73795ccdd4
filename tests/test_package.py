import subprocess
import sys

import dsrun


def test_importing_the_package_loads_no_framework():
    code = "import sys, dsrun, dsrun.compute_worker; dsrun.TfDataServiceConfig; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    loaded = set(done.stdout.split())
    assert "dsrun.config.service_config" in loaded
    assert not loaded & {"tensorflow", "torch", "mpi4py", "horovod", "numpy"}


def test_every_public_name_exists():
    assert [name for name in dsrun.__all__ if not hasattr(dsrun, name)] == []
