import pytest

from tests.cluster.network import running_cluster


@pytest.fixture(scope="session")
def cluster():
    """One set of hosts for the whole run. Tests must leave no process on them."""
    with running_cluster() as running:
        yield running
