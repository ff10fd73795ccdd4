"""The bulk lane, behind a real door."""

import contextlib

import numpy as np
import pytest

from dsrun.engine.lane import LARGE_BYTES, EvictedError, LaneClient, LaneServer
from dsrun.protocol import network
from dsrun.service.door import Door


@pytest.fixture
def lane():
    door = Door(network.listen([network.LOOPBACK], None), lambda host: True)
    client = LaneClient((network.LOOPBACK, door.port), 10)
    with contextlib.closing(door), contextlib.closing(client):
        yield LaneServer(door.lane, cache_bytes=3 * LARGE_BYTES), client


def large(value):
    return np.full(LARGE_BYTES, value, np.uint8)


def test_large_tensors_are_handed_out_once_and_small_ones_stay_in_the_element(lane):
    server, client = lane
    arrays = [np.arange(5), np.random.default_rng(0).random((300, 200))]
    note, left = server.park("epoch", arrays, keep=False)
    assert [array.size for array in left] == [5, 0]
    for whole, original in zip(client.collect(note, left), arrays):
        np.testing.assert_array_equal(whole, original)
    with pytest.raises(EvictedError):
        client.collect(note, left)


def test_a_closed_epoch_is_freed(lane):
    server, client = lane
    closed, open_ = (server.park(epoch, [large(1)], keep=False) for epoch in ("closed", "open"))
    server.discard({"closed"})
    assert server.epochs() == {"open"}
    with pytest.raises(EvictedError):
        client.collect(*closed)
    assert client.collect(*open_)[0][-1] == 1


def test_the_cache_drops_the_oldest_and_never_what_is_still_ahead(lane):
    server, client = lane
    parked = [server.park("sweep", [large(number)], keep=True) for number in range(8)]
    assert [client.collect(*parcel)[0][0] for parcel in parked] == list(range(8))
    assert [client.collect(*parcel)[0][0] for parcel in parked[5:]] == [5, 6, 7]
    with pytest.raises(EvictedError):
        client.collect(*parked[4])
