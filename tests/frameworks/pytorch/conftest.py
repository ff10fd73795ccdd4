import functools

import pytest

import dsrun.torch


@pytest.fixture
def offload(service):
    """Forks only check and take over, so the service makes whatever it can."""
    return functools.partial(dsrun.torch.offload, service.config, local_workers=0)
