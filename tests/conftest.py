import os

import pytest

from tests.support import running_service

# No test service is reachable from other hosts, unless its test asks for that.
os.environ["DSRUN_NETWORK_INTERFACE"] = "lo"


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """One service with two workers for the whole run. Tests must leave it running."""
    with running_service(tmp_path_factory.mktemp("service"), 2) as running:
        yield running
