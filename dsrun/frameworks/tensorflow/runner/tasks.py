"""A worker's tasks: each runs one part of one epoch, for the trainers that connect to it.

A trainer grants credit, and gets at most that many elements, each as soon as it is ready.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph.nodes import GraphDef, const
from dsrun.frameworks.tensorflow.private import register_callback
from dsrun.frameworks.tensorflow.runner import callbacks
from dsrun.frameworks.tensorflow.runner.constant_store import Constants
from dsrun.frameworks.tensorflow.runner.pipeline import Pipeline
from dsrun.net import channel as channels
from dsrun.net import codec
from dsrun.net.channel import Channel
from dsrun.net.codec import Parcel
from dsrun.net.compression import Compressor
from dsrun.process.spawning import Request
from dsrun.worker import memory
from dsrun.worker.cache import Window
from dsrun.worker.counters import COUNTERS

TASK, FILES = b"T", b"F"  # The kinds of connection.

_BEAT_S = 1.0
_SETTLE_S = 0.02  # For the coordinator to notice the same hang-up as this worker.
_TRIM_AFTER_S = 2.0


class _Closed(Exception):
    """The coordinator has taken the task away. To a trainer that must not look like its end."""


class _Task:
    def __init__(self, hello: Mapping[str, Any], graph: bytes, cache_bytes: int) -> None:
        memory.keep_what_is_freed()
        named = GraphDef.FromString(graph)
        for node in named.node:
            if node.name == callbacks.TASK_NODE:
                node.attr["value"].CopyFrom(const(hello["task"], tf.string).attrs["value"])
        self.constants: list[str] = hello["constants"]
        self._pipeline: Pipeline | None = Pipeline(named, hello["types"], hello["packing"])
        self._window = Window(lambda: self._make(1), cache_bytes) if hello["trainer_id"] else None
        self._turn = threading.Lock()
        self._error: Exception | None = None

    def next(self, most: int, trainer_id: str) -> Parcel | None:
        window = self._window
        return window.next(trainer_id) if window else self._make(most)

    def _make(self, most: int) -> Parcel | None:
        with self._turn:
            pipeline = self._pipeline
            try:
                parcel = pipeline.next(most) if pipeline and not self._error else None
            except (tf.errors.OpError, RuntimeError) as error:  # The latter from a closed session.
                parcel, self._error = None, self._error or error.with_traceback(None)
            if parcel is None:
                self._release()
                if self._error:  # Every rank gets it, or the others would go on without elements.
                    raise self._error
            return parcel

    def close(self) -> None:
        self._error, self._window = _Closed(), None
        self._release()

    def _release(self) -> None:
        pipeline, self._pipeline = self._pipeline, None
        if pipeline:
            threading.Thread(target=pipeline.close, name="dsrun-close", daemon=True).start()


class Tasks:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._gates = callbacks.Gates(request)
        self._constants = Constants()
        self._lock = threading.Lock()
        self._tasks: dict[str, _Task] = {}
        self._hung_up = threading.Event()
        register_callback(callbacks.CONSTANT, self._constants.get)
        threading.Thread(target=self._tend, name="dsrun-tend", daemon=True).start()

    def serve(self, peer: socket.socket) -> None:
        channel = channels.accept(peer, self._request.config.key)
        hello = channel.receive()
        graph = channel.read(hello["sizes"][0])
        try:
            self._constants.complete(hello["constants"], channel)
            task = self._join(hello, graph)
            channel.send({})
            self._send(task, hello, channel)
        except (_Closed, OSError):
            pass
        except tf.errors.OpError as error:
            self._finish(channel, {"error": error.error_code, "message": error.message[:100_000]})
        except Exception as error:  # Or the trainer would take it for a worker that has gone.
            self._finish(channel, {"error": tf.errors.INTERNAL, "message": repr(error)[:100_000]})
        finally:
            self._hung_up.set()

    def _join(self, hello: Mapping[str, Any], graph: bytes) -> _Task:
        with self._lock:
            if hello["task"] not in self._tasks:
                if not self._gates.ask("begin", task=hello["task"])["granted"]:
                    raise _Closed
                self._tasks[hello["task"]] = _Task(hello, graph, self._request.cache_bytes)
            return self._tasks[hello["task"]]

    def _send(self, task: _Task, hello: Mapping[str, Any], channel: Channel) -> None:
        compressor = Compressor(hello["compression"], is_local=channel.is_local)
        credit, marks = 0, None
        while True:
            while not credit or channel.readable():
                grant = channel.receive()
                credit += grant["credit"]
                compressor.link_s_per_byte = grant["link"]
            asked_at = time.monotonic()
            parcel = task.next(credit, hello["trainer_id"])
            made_at = time.monotonic()
            if parcel is None:
                return self._finish(channel, {"end": True})
            buffers = codec.buffers_of(parcel)
            header = codec.header_of(parcel, buffers)
            if (newest := self._gates.marks(hello["task"])) != marks:
                header["marks"] = marks = newest
            channel.send(header, compressor.apply(buffers))
            credit -= parcel.count
            COUNTERS.add(
                elements=parcel.count,
                bytes=sum(header["lengths"]),
                making_s=made_at - asked_at,
                sending_s=time.monotonic() - made_at,
            )
            del parcel, buffers  # Or a paused trainer would keep one more in memory.

    @staticmethod
    def _finish(channel: Channel, message: dict[str, Any]) -> None:
        """Closing with credit unread would reset the connection, under what is still in flight."""
        channel.send(message)
        with contextlib.suppress(OSError):
            while True:
                channel.receive()

    def check_files(self, peer: socket.socket) -> None:
        """Name the first of some paths that this worker can't read."""
        channel = channels.accept(peer, self._request.config.key)
        paths = map(bytes.fromhex, channel.receive()["paths"])
        channel.send({"unreadable": next((p.hex() for p in paths if not _can_read(p)), None)})

    def _tend(self) -> None:
        """Report the counters, and free what belongs to epochs that nobody reads any more."""
        freed_at = None
        while True:
            if self._hung_up.wait(_BEAT_S):
                self._hung_up.clear()
                time.sleep(_SETTLE_S)
            held = list(self._gates.tasks() | set(self._tasks.copy()))
            for name in self._gates.ask("worker.beat", tasks=held, totals=COUNTERS.totals())[
                "over"
            ]:
                self._gates.forget(name)
                if task := self._tasks.pop(name, None):
                    task.close()
                freed_at = time.monotonic()
            self._constants.keep(
                [name for t in self._tasks.copy().values() for name in t.constants]
            )
            self._constants.expire()
            if freed_at and time.monotonic() - freed_at > _TRIM_AFTER_S:
                freed_at = None
                memory.give_back()


def _can_read(path: bytes) -> bool:
    if b"://" not in path:
        return os.access(path, os.R_OK)
    try:
        return tf.io.gfile.exists(path)
    except tf.errors.OpError:
        return False
