import pytest

from tests.support import running_service
from tests.support.services import hiding


@pytest.fixture(scope="package")
def environ():
    """TensorFlow is hidden by a sitecustomize, which --offload must not hide in turn."""
    quiet = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    return hiding("tensorflow") | quiet | {"GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="package")
def service(tmp_path_factory, environ):
    with running_service(tmp_path_factory.mktemp("service"), 2, env=environ) as running:
        yield running
