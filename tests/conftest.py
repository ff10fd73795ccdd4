import pytest

from tests.support import running_service


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """One service with two workers for the whole run. Tests must leave it running."""
    with running_service(tmp_path_factory.mktemp("service"), 2) as running:
        yield running
