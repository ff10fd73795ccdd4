import pytest

import dsrun


@pytest.fixture
def send(service):
    return lambda dataset, **options: dsrun.send_to_data_service(dataset, service.config, **options)
