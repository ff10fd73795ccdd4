"""Hosts that differ from the trainer. `is_in_runner` stands for whatever they have or lack."""

import asyncio
import contextlib
import ctypes
import http.client
import http.server
import itertools
import logging
import multiprocessing
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

import dsrun.torch
from tests.client.loaders.datasets import Numbers
from tests.support.offloading import meter_of, share_of
from tests.support.processes import is_in_runner, only_in_runners

pytestmark = pytest.mark.forks


class Stream(IterableDataset):
    def __init__(self, length, make):
        self.length, self.make = length, make

    def __iter__(self):
        return map(self.make, range(self.length))


@pytest.fixture(params=["map", "stream", "dsrun's", "shards"])
def read(request, service, offload):
    """All samples of one kind of loader."""

    def samples(length, make):
        if request.param == "shards":
            return list(dsrun.from_shards([length], lambda n: map(make, range(n)), service.config))
        if request.param == "dsrun's":
            return list(
                dsrun.DataLoader(Numbers(length, make), None, compute_config=service.config)
            )
        dataset = (Numbers if request.param == "map" else Stream)(length, make)
        with offload():
            return list(DataLoader(dataset, None, num_workers=1))

    return samples


def test_a_host_that_differs_gives_no_batch_and_the_field_is_named(read, caplog):
    samples = read(30, lambda index: {"index": index, "crop": 224 if is_in_runner() else 512})
    assert samples == [{"index": index, "crop": 512} for index in range(30)]
    (warning,) = caplog.messages
    assert f"['crop'] differs on host {socket.gethostname()}" in warning


def test_a_sample_that_fails_only_on_a_host_is_made_here(read, caplog):
    def make(index):
        if index == 25 and is_in_runner():
            raise FileNotFoundError("25.jpg")
        return index

    assert read(60, make) == list(range(60))
    assert f"fails on host {socket.gethostname()}: FileNotFoundError: 25.jpg" in caplog.text


def test_a_sample_that_kills_only_a_hosts_runner_is_made_here(read):
    assert read(30, lambda i: os._exit(3) if i == 25 and is_in_runner() else i) == list(range(30))


def test_the_last_bits_of_floats_may_differ(read):
    values = np.random.default_rng(0).normal(size=(8, 5000)).astype(np.float32)
    samples = read(8, lambda i: np.nextafter(values[i], 9) if is_in_runner() else values[i])
    assert np.array_equal(np.stack(samples), np.nextafter(values, 9))


def test_where_a_fork_raises_the_service_is_used(read):
    assert read(30, only_in_runners(int)) == list(range(30))


def test_skip_errors_leaves_out_nothing_that_loads_here(service):
    dataset = Numbers(40, lambda index: {}[index] if index == 25 and is_in_runner() else index)
    loader = dsrun.DataLoader(dataset, 4, compute_config=service.config, skip_errors=5)
    assert np.concatenate(list(loader)).tolist() == list(range(40))


def test_a_late_mismatch_is_said_loudly_and_the_rest_is_local(offload, caplog):
    def make(index):
        return -1 if index > 50 and is_in_runner() else index

    loader, seen = DataLoader(Numbers(10**9, make), None, num_workers=2), []
    with offload():
        iterator = iter(loader)
        while not caplog.records:
            seen.append(next(iterator))
        seen.append(next(iterator))
        assert [next(iterator) for _ in range(200)] == list(range(len(seen), len(seen) + 200))
        loader.dataset.length = 100
        assert list(loader) == list(range(100))  # The host stays out.
    assert caplog.records[0].levelno == logging.ERROR
    assert "Some of its batches were wrong. batch differs" in caplog.messages[0]


@pytest.mark.parametrize("local_workers", [0, None])
def test_where_a_fork_hangs_the_service_is_used(offload, monkeypatch, local_workers):
    monkeypatch.setattr("dsrun.client.loaders.checked._HUNG_S", 0.5)
    (held := threading.Lock()).acquire()  # As by another thread of the trainer's, at the fork.

    def make(index):
        with held:
            return index

    loader = DataLoader(Numbers(60, make), None, num_workers=2)
    with offload(local_workers=local_workers):
        assert list(loader) == list(loader) == list(range(60))
    assert "it hangs" in meter_of(loader).note


def test_forks_have_their_own_offsets_in_an_open_file(offload, tmp_path):
    def record(index):
        file.seek(index)
        os.sched_yield()
        return file.read(1)

    (tmp_path / "records").write_bytes(bytes(range(200)))
    with open(tmp_path / "records", "rb", buffering=0) as file:
        for local_workers in 0, 2:
            with offload(local_workers=local_workers):
                records = list(DataLoader(Numbers(200, record), None, num_workers=2))
            assert b"".join(records) == bytes(range(200)) and file.tell() == 0


def test_a_replaced_file_is_followed_and_never_mixed_in(offload, tmp_path):
    def publish(value):
        np.save(tmp_path / "new.npy", np.full(40, value))
        os.replace(tmp_path / "new.npy", tmp_path / "labels.npy")

    labels = []
    loader = DataLoader(Numbers(40, lambda i: int(labels[0][i])), None, num_workers=2)
    with offload(required=True):
        for epoch in range(3):
            publish(epoch)
            labels[:] = [np.load(tmp_path / "labels.npy", mmap_mode="r")]
            assert list(loader) == [epoch] * 40
        publish(9)
        assert list(loader) == [2] * 40  # What the trainer has mapped.
    assert share_of(loader) == 1


def test_batches_are_the_programs_own(offload):
    def doubled(index):
        batches[index] *= 2
        return 0

    images = Numbers(4, lambda _: np.asarray(Image.new("L", (600, 600), 1)))
    with offload(required=True):
        batches = [batch for (batch,) in DataLoader(images, num_workers=1, collate_fn=list)]
    assert all(batch.flags.writeable for batch in batches)
    assert torch.cat(list(DataLoader(Numbers(4, doubled), num_workers=1))).sum() == 0
    assert [batch.max() for batch in batches] == [1] * 4


@pytest.mark.parametrize("local_workers", [0, None])
@pytest.mark.parametrize("source", ["files", "a cursor", "a manager's queue"])
def test_no_probe_takes_a_sample_from_a_queue(offload, tmp_path, source, local_workers):
    def take(_):
        time.sleep(0.02)
        if source == "files":
            (first := min(tmp_path.glob("*.item"))).unlink()
            return int(first.stem)
        if source == "a cursor":
            cursor.write_text(str(number := int(cursor.read_text()) + 1))
            return number - 1
        return queue.get_nowait()

    (cursor := tmp_path / "cursor").write_text("0")
    with multiprocessing.Manager() as manager, offload(local_workers=local_workers):
        queue = manager.Queue()
        for number in range(60):
            (tmp_path / f"{number:02}.item").touch()
            queue.put(number)
        assert list(DataLoader(Stream(60, take), None, num_workers=1)) == list(range(60))


@pytest.fixture
def web():
    """Its files hold their names, and each other request takes the next number."""
    numbers = itertools.count()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name, is_file, _ = self.path[1:].partition(".txt")
            self.send_response(200, name if is_file else str(next(numbers)))
            self.end_headers()

        do_POST = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_address
        server.shutdown()


def by_http_client(address, method, path):
    with contextlib.closing(http.client.HTTPConnection(*address)) as connection:
        connection.request(method, path)
        return int(connection.getresponse().reason)


def by_asyncio(address, method, path):
    async def ask():
        reader, writer = await asyncio.open_connection(*address)
        writer.write(f"{method} {path} HTTP/1.0\r\n\r\n".encode())
        return int((await reader.read()).split()[2])

    return asyncio.run(ask())


def by_native_code(address, method, path):
    libc = ctypes.CDLL(None)
    peer = struct.pack("H", socket.AF_INET) + struct.pack("!H4s8x", address[1], b"\x7f\0\0\1")
    with open(libc.socket(socket.AF_INET, socket.SOCK_STREAM, 0), "r+b", 0) as connection:
        libc.connect(connection.fileno(), peer, len(peer))
        connection.write(f"{method} {path} HTTP/1.0\r\n\r\n".encode())
        return int(connection.read().split()[2])


def by_another_program(address, method, path):
    code = f"import http.client as h; c = h.HTTPConnection(*{address}); c.request(*{method, path})"
    command = [sys.executable, "-Sc", f"{code}; print(c.getresponse().reason)"]
    return int(subprocess.check_output(command))


@pytest.mark.parametrize(
    ("ask", "method"),
    [
        (by_http_client, "POST"),
        (by_http_client, "GET"),
        (by_asyncio, "GET"),
        (by_native_code, "GET"),
    ],
)
def test_no_probe_takes_a_sample_from_a_web_service(offload, web, ask, method):
    with offload():
        loader = DataLoader(Stream(20, lambda _: ask(web, method, "/next")), None, num_workers=1)
        assert list(loader) == list(range(20))
    assert "may be a queue" in meter_of(loader).note


@pytest.mark.parametrize("ask", [by_http_client, by_another_program])
def test_a_stream_of_files_from_the_web_is_offloaded(offload, web, ask):
    with offload(required=True):
        stream = Stream(6, lambda number: ask(web, "GET", f"/{number}.txt?signed"))
        assert list(DataLoader(stream, None, num_workers=1)) == list(range(6))


def test_no_trial_takes_a_sample_from_an_inherited_pipe(offload):
    queue = multiprocessing.SimpleQueue()
    for number in range(80):
        queue.put(number)
    with offload(local_workers=None):
        got = list(DataLoader(Numbers(60, lambda _: queue.get()), None, num_workers=1))
    assert (got, queue.get()) == (list(range(60)), 60)


def test_where_a_fork_cannot_collate_the_service_is_used(offload):
    with offload():
        loader = DataLoader(Numbers(12), 4, num_workers=1, collate_fn=only_in_runners(sum))
        assert list(loader) == [6, 22, 38]


def test_where_a_fork_crashes_the_service_is_used(offload):
    def make(index):
        return index if is_in_runner() else os.kill(os.getpid(), signal.SIGSEGV)

    with offload():
        assert list(DataLoader(Numbers(6, make), None, num_workers=1)) == list(range(6))
