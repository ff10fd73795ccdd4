import pytest

from tests.launch.environments import ALL, BOTH_MPIS


@pytest.fixture(params=ALL)
def anywhere(request):
    return request.param


@pytest.fixture(params=BOTH_MPIS, scope="module")
def mpi(request):
    return request.param
