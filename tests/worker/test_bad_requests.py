"""No request, however wrong, and no local failure ends a process that jobs share."""

import contextlib
import errno
import itertools
import os
import socket
import subprocess
import threading

import pytest
import tensorflow as tf

import dsrun
from dsrun.client.streams import files
from dsrun.launch.node import frames, host_supervisor
from dsrun.net import channel
from dsrun.net.authentication import Signer
from dsrun.net.calls import Connection
from dsrun.net.codec import ObjectCodec
from dsrun.net.messages import data
from dsrun.net.messages.forks import Preload
from dsrun.net.messages.launch import StartRank
from dsrun.net.messages.status import GetStatus
from dsrun.net.payload import Arrival, LoaderTask
from dsrun.worker.loader_runner import LoaderRunner
from tests.support import wait_until
from tests.support.data import listed


@pytest.mark.parametrize(
    ("requests", "cause"),
    [
        ([data.OpenFileCheck(False), data.CheckFiles(["a\0b"])], "null byte"),
        ([data.OpenImage("name", "numpy", Preload([], {"A": "a\0b"}))], "null byte"),
        ([data.OpenImage("name", "numpy", Preload([], {"A=B": ""}))], "variable name"),
        ([data.OpenImage("name", "no template", None)], "no such loader"),
    ],
)
def test_a_wrong_request_is_answered_with_its_cause(service, requests, cause):
    before = service.status()["workers"]
    with Connection(service.config) as connection:
        worker = connection.call(GetStatus()).workers[0]
    with contextlib.closing(channel.connect(worker, service.config)) as opened:
        for request in requests:
            opened.send(request)
        assert cause in opened.receive(data.Failure).summary
    assert service.status()["workers"] == before


def test_a_file_name_with_a_nul_is_named(service):
    with pytest.raises(dsrun.PipelineError, match=r"/data/a\\x00.* holds a NUL"):
        names = tf.data.TFRecordDataset(["/data/a\0/data/b\0"])
        dsrun.send_to_data_service(names, service.config, ordered=False)


def test_a_dead_mount_on_a_worker_is_named_and_holds_up_no_trainer(
    service, tmp_path, monkeypatch, caplog
):
    (tmp_path / "lines").write_text("one\n")
    lines, released = tf.data.TextLineDataset(tmp_path / "lines"), threading.Event()
    monkeypatch.setattr(files, "_check_on", lambda worker, *_: worker.rank and released.wait())
    times = itertools.count(step=10)
    monkeypatch.setattr(files, "time", type("Time", (), {"monotonic": times.__next__}))
    sent = dsrun.send_to_data_service(lines, service.config, ordered=False)
    released.set()
    assert "files takes worker 1" in caplog.text
    assert listed(sent) == [b"one"]


def test_a_size_past_the_limit_is_refused_at_once(service):
    with pytest.raises(dsrun.ConfigError, match="limit of 100,000 ranks"):
        dsrun.send_to_data_service(tf.data.Dataset.range(3), service.config, 0, 10**9)
    with pytest.raises(dsrun.ConfigError, match="limit of 100,000 ranks"):
        dsrun.DataLoader(range(3), 1, compute_config=service.config, rank=0, size=10**9)


def test_epochs_do_not_pile_up_behind_a_rank_that_is_far_behind(service):
    rows = tf.data.Dataset.range(400).map(lambda row: tf.fill([5000], row))
    shared = {"size": 2, "reuse_dataset": True, "ordered": False}
    early, late = (dsrun.send_to_data_service(rows, service.config, n, **shared) for n in (0, 1))
    before = service.status()["epochs"]
    taken = [[int(row[0]) for row in early.take(3)] for _ in range(8)]
    wait_until(lambda: service.status()["epochs"] <= before + 3)
    for first in taken:
        rest = [int(row[0]) for row in late]
        assert len({*first, *rest}) == 3 + len(rest) > 100  # The first rank had read ahead.


def test_a_rank_that_cannot_be_added_does_not_end_its_hosts_supervisor(monkeypatch, capfd):
    def refuse(*_, **__):
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))

    supervisor = host_supervisor.HostSupervisor.__new__(host_supervisor.HostSupervisor)
    supervisor._pool = None
    monkeypatch.setattr(subprocess, "Popen", refuse)
    supervisor._obey(StartRank(3, "[]"))
    sent = frames.Decoder(None).feed(capfd.readouterr().out.encode())
    assert [(frame.rank, frame.kind) for frame in sent] == [
        (3, "start"),
        (3, "stderr"),
        (3, "exit"),
    ]
    assert os.strerror(errno.EAGAIN).encode() in sent[1].payload


def test_a_runners_own_oserror_is_not_taken_for_a_trainer_that_has_gone():
    class Failing(LoaderTask):
        def release(self, pin):
            raise BrokenPipeError("of the dataset's own pipe")

    trainer, runner = (
        channel.Channel(end, Signer(b"key", is_server), is_local=True)
        for end, is_server in zip(socket.socketpair(), (False, True))
    )
    serve = LoaderRunner(runner, ObjectCodec(), None).start_and_serve
    trainer.send(data.ReleaseChain(0))
    with pytest.raises(BrokenPipeError, match="own pipe"):
        serve(lambda: (Failing(), Arrival([], [])))
    trainer.close()
    serve(lambda: (Failing(), Arrival([], [])))


@pytest.mark.parametrize("ordered", [True, False])
def test_a_crash_comes_with_the_runners_last_output(service, ordered):
    def crash(row):
        if row == 150:
            print("libfoo: out of handles")
            os._exit(3)
        return row

    rows = tf.data.Dataset.range(200).map(lambda row: tf.numpy_function(crash, [row], tf.int64))
    with pytest.raises(dsrun.PipelineError, match=r"(?s)status 3.*libfoo: out of handles"):
        listed(dsrun.send_to_data_service(rows, service.config, ordered=ordered))
