"""Arrays over a real channel, behind a real gateway."""

import contextlib
import dataclasses
import queue
import threading

import numpy as np
import pytest

from dsrun.agent.gateway import Access, Gateway
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.net import channel, codec, network
from dsrun.net.arrays import Batch
from dsrun.net.compression import Compressor
from dsrun.net.messages.data import Elements
from dsrun.net.refusals import Refusals
from dsrun.worker.cache import CrossTrainerCache
from tests.support import reports

CONFIG = TfDataServiceConfig(1, 1, "compute", {}, b"key", 10)
NOISE = np.random.default_rng(0).integers(0, 256, 200_000, np.uint8)


@pytest.fixture(params=[False, True], ids=["plain", "encrypted"])
def echo(request):
    """A worker's entry, and a queue of the batches that it is to send."""
    to_send = queue.SimpleQueue()

    def handle(peer, signer):
        with peer, contextlib.suppress(OSError):
            proved = channel.accept(peer, signer)
            batch, setting = to_send.get(timeout=10)
            layout, buffers = codec.encode_arrays(batch.arrays)
            sent = Compressor(setting, is_local=False).apply(layout, buffers)
            proved.send(Elements(layout, batch.count), sent)

    def hand_off(peer, signer):
        threading.Thread(target=handle, args=[peer.dup(), signer]).start()

    access = Access(CONFIG.key, list, Refusals())
    gateway = Gateway(network.listen([network.LOOPBACK], None), access, print, to_worker=hand_off)
    with contextlib.closing(gateway):
        address = f"{network.LOOPBACK}:{gateway.port}"
        route = gateway.route([])
        route.network = "elsewhere" if request.param else route.network
        yield reports.worker(address=address, route=route), to_send


@pytest.mark.parametrize("setting", [None, "snappy"])
@pytest.mark.parametrize("rows", [3, 30_000])
def test_arrays_arrive_as_they_were(echo, setting, rows):
    strings = np.array([b"", b"a\0", b"\xff" * 9] * (rows // 3), object)
    arrays = [
        strings,
        np.zeros((rows, 4)),
        NOISE[:rows],
        np.zeros((rows, 0)),
        np.arange(rows)[::-1],
    ]
    echo[1].put((Batch(arrays, rows), setting))
    peer = channel.connect(echo[0], CONFIG)
    layout = peer.receive(Elements).layout
    assert (peer.sizes[2] < layout.lengths[2]) == bool(setting)
    arrived = codec.decode_arrays(codec.read(peer, layout), [array.dtype for array in arrays])
    assert len(arrived) == len(arrays)
    for got, sent in zip(arrived, arrays):
        np.testing.assert_array_equal(got, sent, strict=True)


def test_without_the_key_a_worker_sends_nothing(echo):
    echo[1].put((Batch([NOISE]), None))
    with pytest.raises(OSError, match=r"closed the connection|reset|Broken pipe"):
        channel.connect(echo[0], dataclasses.replace(CONFIG, key=b"another"))
    assert not echo[1].empty()


def test_the_cache_drops_the_oldest_and_keeps_each_trainers_place():
    made = (Batch([np.full(100_000, number, np.uint8)]) for number in range(8))
    window = CrossTrainerCache(lambda: next(made, None), 350_000)

    def read(trainer, count):
        return [batch and batch.arrays[0][0] for batch in map(window.next, [trainer] * count)]

    assert read("slow", 1) == [0]
    assert read("fast", 7) == list(range(7))
    assert read("slow", 5) == [4, 5, 6, 7, None]
