import pytest

from tests.cluster.network import running_cluster
from tests.cluster.trainers import trainer_on


@pytest.fixture(scope="session")
def cluster():
    """One set of hosts for the whole run. Tests must leave no process on them."""
    with running_cluster() as running:
        yield running


@pytest.fixture(scope="module")
def trainer(cluster):
    with trainer_on(cluster.c) as running:
        running.call("take", 0)  # It has loaded TensorFlow.
        yield running
