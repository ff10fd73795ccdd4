"""Large buffers arrive in memory that is used again, and on one host never pass the socket."""

import multiprocessing
import os
import socket
import threading

import msgspec
import numpy as np
import pytest

from dsrun.net import codec, network, shared_memory
from dsrun.net.authentication import Signer
from dsrun.net.buffers import BufferPool, Receiver
from dsrun.net.channel import Channel
from dsrun.net.messages.data import Credit, Elements

SIZE = 300_000


class Link:
    """A trainer's end and a runner's. Each batch is filled with its number."""

    def __init__(self, pool):
        with socket.create_server((network.LOOPBACK, 0)) as listener:
            near = socket.create_connection(listener.getsockname())
            self.runner = Channel(listener.accept()[0], Signer(b"key", True))
        self.trainer = Channel(near, Signer(b"key", False))
        self.receiver = Receiver(self.trainer, pool)

    def ask(self, change=lambda offer: offer):
        self.trainer.send(Credit(1, 0), offers=list(map(change, self.receiver.offers(1))))
        self.runner.receive(Credit)

    def get(self, number, size=SIZE, **options):
        self.ask(**options)
        layout, buffers = codec.encode_arrays([np.full(size, number, np.uint8), np.arange(3)])
        sender = threading.Thread(target=self.runner.send, args=[Elements(layout, 1), buffers])
        sender.start()
        encoded = self.receiver.read(self.trainer.receive(Elements).layout)
        sender.join()
        large, small = codec.decode_arrays(encoded, [np.uint8, np.int64])
        assert (set(large.tolist()), len(large), small.tolist()) == ({number}, size, [0, 1, 2])
        return large


@pytest.fixture
def pool():
    return BufferPool()


@pytest.mark.parametrize("is_local", [True, False])
def test_memory_that_was_freed_is_used_again(pool, is_local):
    link = Link(pool)
    link.trainer.is_local = is_local
    assert len({link.get(number).ctypes.data for number in range(9)}) == 1
    assert bool(link.trainer.placed) == is_local


def test_batches_that_are_kept_or_changed_stay_so_and_take_no_descriptors(pool):
    link, before = Link(pool), len(os.listdir("/proc/self/fd"))
    kept = [link.get(number, SIZE * (1 + number % 5))[-9:] for number in range(40)]
    kept[7][:] = 99
    link.get(200)
    assert [set(each.tolist()) for each in kept] == [{99 if n == 7 else n} for n in range(40)]
    assert len(os.listdir("/proc/self/fd")) <= before + 2


def test_a_sender_that_cannot_reach_the_memory_uses_the_socket(pool, tmp_path):
    link = Link(pool)
    link.get(0)
    with open(tmp_path / "other", "wb") as other:
        link.get(1, change=lambda offer: msgspec.structs.replace(offer, descriptor=other.fileno()))
    assert (link.trainer.placed, (tmp_path / "other").read_bytes()) == ({}, b"")


def test_a_sender_that_was_given_up_cannot_reach_later_batches(pool):
    frozen = Link(pool)
    frozen.get(0)
    (offer,) = frozen.receiver.offers(1)
    del frozen
    batch = Link(pool).get(1)
    shared_memory.write_into_offer(offer, [memoryview(bytes(SIZE))])
    assert set(batch.tolist()) == {1}


def test_a_forked_process_keeps_the_batch_that_it_has_inherited(pool):
    def look():
        os._exit(int(not (go.wait(10) and set(held[0].tolist()) == {1})))

    link, forking = Link(pool), multiprocessing.get_context("fork")
    held, go = [link.get(1)], forking.Event()
    (child := forking.Process(target=look)).start()
    held.clear()
    for number in 2, 3, 4:
        link.get(number)
    go.set()
    child.join(10)
    assert child.exitcode == 0
