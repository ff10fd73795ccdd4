"""Version 2 of a tf.data stream's state, which counts its shuffles' draws."""

import tensorflow as tf

import dsrun
from tests.released.readings import SAMPLES, sample
from tests.released.streams import take


def build():
    return tf.data.Dataset.range(30).shuffle(30, seed=1).batch(5).repeat(2)


def test_it_is_followed_by_the_local_epochs(service):
    local, sent = build(), dsrun.send_to_data_service(build(), service.config)
    _, second, third = (take(local) for _ in range(3))
    sent.load_state_dict(sample(SAMPLES / "stream-v2.json"))  # After 8 batches of epoch 1.
    assert [take(sent), take(sent)] == [second[40:], third]
