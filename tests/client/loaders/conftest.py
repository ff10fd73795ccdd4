import functools

import pytest

import dsrun.torch


@pytest.fixture
def loader(service):
    return functools.partial(dsrun.torch.DataLoader, compute_config=service.config)
