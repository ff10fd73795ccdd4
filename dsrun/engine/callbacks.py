"""The Python functions that planned graphs call inside a worker process."""

from __future__ import annotations

import collections
import logging
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from dsrun.engine import pieces, tensors
from dsrun.engine.graph import GraphDef
from dsrun.engine.lane import LaneServer
from dsrun.engine.private import register_callback
from dsrun.engine.rpc import Dispatcher
from dsrun.engine.transfer import PARK
from dsrun.errors import DsrunError
from dsrun.protocol.connection import Connection
from dsrun.protocol.spawning import Request

MASK = "dsrun_mask"
IS_OPEN = "dsrun_is_open"
KEEP_BATCH = "dsrun_keep_batch"
CONSTANT = "dsrun_constant"
UNREADABLE = "dsrun_unreadable"

_SWEEP_INTERVAL_S = 2.0
# Long enough to span the gap between two epochs of one pipeline.
_CONSTANT_LIFETIME_S = 300.0

log = logging.getLogger("dsrun")


def install(request: Request, handlers: Any) -> None:
    """Call once in a worker process, before its server starts."""
    worker = _Callbacks(request, handlers)
    register_callback(MASK, worker.mask)
    register_callback(IS_OPEN, worker.is_open)
    register_callback(KEEP_BATCH, worker.keep_batch)
    register_callback(CONSTANT, worker.constant)
    register_callback(PARK, worker.park)
    register_callback(UNREADABLE, _unreadable)
    threading.Thread(target=worker.sweep, name="dsrun-sweep", daemon=True).start()


class _Callbacks:
    def __init__(self, request: Request, handlers: Any) -> None:
        self._rank = request.rank
        self._coordinator = Connection(request.config)
        self._dispatcher = Dispatcher(request.dispatcher_address, request.config.timeout)
        self._lane = LaneServer(request.lane, request.cache_bytes // 2, handlers)
        self._gates: dict[str, dict[int, Iterator[np.ndarray]]] = collections.defaultdict(dict)
        self._constants: dict[bytes, tuple[float, np.ndarray]] = {}

    def _ask(self, method: str, **params: Any) -> dict[str, Any]:
        try:
            return self._coordinator.call(method, **params)
        except DsrunError as error:
            # An exception would be swallowed by ignore_errors(), and with it a piece of the epoch.
            log.error("This worker lost its coordinator: %s", error)
            os._exit(1)

    def mask(self, call: np.ndarray, epoch: bytes, gate: np.ndarray) -> list[Any]:
        """Whether the epoch is still read, and which of the next positions are this worker's."""
        key, number = epoch.decode(), int(gate[0])
        gates = self._gates[key]
        if call == 0 or number not in gates:
            gates[number] = self._pass(key, *map(int, gate))
        mask = next(gates[number], None)
        return [False, np.zeros(0, bool)] if mask is None else [True, mask]

    def _pass(
        self, epoch: str, gate: int, unit: int, dealt: int, total: int, largest: int
    ) -> Iterator[np.ndarray]:
        where = {"epoch": epoch, "gate": gate, "worker": self._rank}
        start = self._ask("enter", **where, unit=unit, dealt=dealt, total=total, largest=largest)
        if start:
            yield from pieces.masks(start, unit, lambda: self._ask("claim", **where).get("piece"))

    def is_open(self, epoch: bytes) -> bool:
        return self._ask("has_work", epoch=epoch.decode(), worker=self._rank)["has_work"]

    def keep_batch(self, epoch: bytes, size: np.ndarray, keep: np.ndarray) -> bool:
        """Report a batch that drop_remainder drops."""
        if not keep:
            self._ask("dropped", epoch=epoch.decode(), count=int(size))
        return bool(keep)

    def constant(self, name: bytes) -> np.ndarray:
        """A large constant. It crosses the network once, not once per epoch."""
        _, array = self._constants.get(name, (0.0, None))
        if array is None:
            graph = GraphDef.FromString(self._dispatcher.graph(name.decode()))
            tensor = graph.node[0].attr["value"].tensor
            if tensors.is_plain(tf.as_dtype(tensor.dtype)):
                array = tensors.aligned_copy(tf.make_ndarray(tensor))
            else:
                array = tensors.boxed(tensor.SerializeToString())
        self._constants[name] = time.monotonic(), array
        return array

    def park(self, epoch: bytes, keep: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
        note, left = self._lane.park(epoch.decode(), arrays, bool(keep))
        return [tensors.boxed(note), *left]

    def sweep(self) -> None:
        """Free what belongs to epochs that nobody reads any more."""
        while True:
            time.sleep(_SWEEP_INTERVAL_S)
            held = self._lane.epochs() | set(self._gates.copy())
            if held:
                closed = set(self._ask("closed_epochs", epochs=list(held))["epochs"])
                self._lane.discard(closed)
                for epoch in closed:
                    self._gates.pop(epoch, None)
            for name, (used, _) in self._constants.copy().items():
                if time.monotonic() - used > _CONSTANT_LIFETIME_S:
                    del self._constants[name]


def _unreadable(paths: np.ndarray) -> np.ndarray:
    """The first path that this worker can't read, or an empty string."""
    for path in paths:
        readable = tf.io.gfile.exists(path) if b"://" in path else os.access(path, os.R_OK)
        if not readable:
            return tensors.boxed(path)
    return tensors.boxed(b"")
