"""A graph that was changed on its way is not run, and the trainer sends it again."""

import numpy as np
import pytest
import tensorflow as tf

import dsrun
from dsrun.net.channel import Channel
from dsrun.net.messages.data import ConstantValue, LoadTask, StartTask
from tests.support import wait_until


@pytest.mark.parametrize(
    ("kind", "ordered"), [(StartTask, False), (ConstantValue, False), (LoadTask, True)]
)
def test_a_changed_graph_is_refused(service, monkeypatch, kind, ordered):
    send, changed = Channel.send, []

    def tampering(channel, message, buffers=(), offers=()):
        if isinstance(message, kind) and not changed:
            changed.append(message)
            content = bytes(buffers[0])
            buffers = [content.replace(b"honest", b"forged")[:-1] + bytes([content[-1] ^ 1])]
        send(channel, message, buffers, offers)

    monkeypatch.setattr(Channel, "send", tampering)
    table, before = tf.constant(np.random.default_rng().random(200_000)), service.status()
    dataset = tf.data.Dataset.range(40).map(lambda n: (n, "honest", tf.gather(table, n)))
    sent = dsrun.send_to_data_service(dataset, service.config, ordered=ordered)
    assert sorted(sent.as_numpy_iterator()) == list(dataset.as_numpy_iterator())
    assert changed
    wait_until(lambda: service.status()["refused_total"] == before["refused_total"] + 1)
    wait_until(lambda: "does not match its signature" in service.log(), what=service.log)
