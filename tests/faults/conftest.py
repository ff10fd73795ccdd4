import functools
import gc

import pytest

import dsrun
from tests.support import running_service, wait_until
from tests.support.faults import TIMEOUT_S


@pytest.fixture(scope="package")
def battered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    options = "--timeout", TIMEOUT_S, "--max-restarts", 1000, "--work-dir", folder / "work"
    with running_service(folder, 2, *options) as running:
        yield running


@pytest.fixture
def service(battered):
    """Two workers. A test may kill any server, and the next one finds them all up."""

    def is_whole():
        status = battered.status()
        return {server["state"] for server in status["workers"] + status["dispatchers"]} == {"up"}

    gc.collect()  # An earlier test's open epochs would report losses too.
    wait_until(is_whole, 60, battered.log)
    return battered


@pytest.fixture
def send(service):
    return functools.partial(
        dsrun.send_to_data_service, compute_config=service.config, ordered=False
    )
