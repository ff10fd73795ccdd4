"""States of tf.data streams in each stored version. The samples never change."""

import pytest

import dsrun
from tests.released.readings import sample
from tests.released.streams import PIPELINES


@pytest.mark.parametrize("name", PIPELINES)
def test_a_stored_state_gives_the_rest_of_its_epoch_and_the_next(service, name):
    (build, ordered), stored = PIPELINES[name], sample("tf-data-v1.json")[name]
    sent = dsrun.send_to_data_service(build(), service.config, ordered=ordered)
    sent.load_state_dict(stored["state"])
    for wanted in stored["epochs"]:
        given = [int(row) for batch in sent.as_numpy_iterator() for row in batch]
        assert (given if ordered else sorted(given)) == wanted
