"""The Python functions through which planned graphs in a runner talk to the coordinator."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from dsrun.errors import DsrunError
from dsrun.frameworks.tensorflow.private import register_callback
from dsrun.frameworks.tensorflow.runner import masks
from dsrun.net.messages import Reply
from dsrun.net.messages.trainers import Marks
from dsrun.net.messages.workers import (
    PIECE_BYTES,
    ClaimSplit,
    EnterGate,
    FailTask,
    GateSizes,
    GiveToJoin,
    HasWork,
    LeaveJoin,
    TakeFromJoin,
    TaskCall,
)
from dsrun.worker.runner import WorkerLink

MASK = "dsrun_mask"
IS_OPEN = "dsrun_is_open"
PUT_ASIDE, EXCHANGE = "dsrun_put_aside", "dsrun_exchange"
CONSTANT = "dsrun_constant"
# The constant that holds a graph's task: "epoch/part", or the epoch alone where TensorFlow's own
# worker runs the graph.
TASK_NODE = "dsrun_epoch"


class GateError(Exception):
    """A task's pipeline ended early, because one of its calls to the coordinator failed."""


class Gates:
    """Answers the gates and joins of all graphs in this process. Make one before any graph runs."""

    def __init__(self, worker: WorkerLink) -> None:
        self._worker = worker
        self._passes: dict[str, dict[int, Iterator[np.ndarray]]] = {}
        self._marks: dict[str, Marks] = {}
        self._aside: dict[str, dict[int, list[bytes]]] = {}  # Examples, by task and join.
        self._failures: dict[str, str] = {}
        register_callback(MASK, self._mask)
        register_callback(IS_OPEN, self._is_open)
        register_callback(PUT_ASIDE, self._put_aside)
        register_callback(EXCHANGE, self._exchange)

    def marks(self, task: str) -> Marks:
        """For each gate, the pass and the position up to which this task has been given work."""
        return self._marks.get(task, {}).copy()

    def check(self, task: str) -> None:
        if task in self._failures:
            raise GateError(self._failures[task])

    def forget(self, task: str) -> None:
        self._passes.pop(task, None)
        self._marks.pop(task, None)
        self._aside.pop(task, None)
        self._failures.pop(task, None)

    def _ask(self, call: TaskCall[Reply]) -> Reply | None:
        """None after a failure, which ends the task's pipeline and fails its epoch.

        An exception would be swallowed by ignore_errors(), and with it a part of the epoch.
        """
        if call.task not in self._failures:
            try:
                return self._worker.call(call)
            except (DsrunError, OSError) as error:
                self._failures[call.task] = str(error)
                with contextlib.suppress(DsrunError, OSError):
                    self._worker.call(FailTask(str(error), task=call.task))
        return None

    def _mask(self, call: np.ndarray, task: bytes, gate: np.ndarray) -> list[Any]:
        """Whether the epoch is still read, and which of the next positions are this task's."""
        name, (number, *sizes) = task.decode(), map(int, gate)
        passes = self._passes.setdefault(name, {})
        if call == 0 or number not in passes:
            passes[number] = self._pass(name, number, GateSizes(*sizes))
        mask = next(passes[number], None)
        return [False, np.zeros(0, bool)] if mask is None else [True, mask]

    def _pass(self, task: str, gate: int, sizes: GateSizes) -> Iterator[np.ndarray]:
        if not (deal := self._ask(EnterGate(gate, sizes, task=task))):
            return
        marks = self._marks.setdefault(task, {})
        marks[gate] = deal.number, deal.dealt

        def claim() -> tuple[int, int] | None:
            if split := self._ask(ClaimSplit(gate, task=task)):
                marks[gate] = deal.number, split[1]
            return split

        yield from masks.masks(deal, sizes.unit, claim)

    def _is_open(self, task: bytes) -> bool:
        return bool(self._ask(HasWork(task=task.decode())))

    def _put_aside(self, join: np.ndarray, task: bytes, *parts: bytes) -> bool:
        examples = self._aside.setdefault(task.decode(), {}).setdefault(int(join), [])
        examples.append(msgspec.msgpack.encode(parts))
        return False

    def _exchange(self, sizes: np.ndarray, task: bytes) -> list[np.ndarray]:
        """Give the pool what was put aside. Returns the examples that it gives back, as columns."""
        name, (join, unit, is_endless, width) = task.decode(), map(int, sizes)
        aside = self._aside.get(name, {}).pop(join, None)
        given, taken = msgspec.msgpack.encode(aside) if aside else b"", bytearray()
        for start in range(0, len(given), PIECE_BYTES):
            self._ask(GiveToJoin(join, given[start : start + PIECE_BYTES], task=name))
        self._ask(LeaveJoin(join, unit, bool(is_endless), task=name))
        while piece := self._ask(TakeFromJoin(join, task=name)):
            taken += piece
        is_whole = taken and name not in self._failures
        examples = map(msgspec.msgpack.decode, msgspec.msgpack.decode(taken) if is_whole else [])
        return list(np.array(list(examples), object).reshape(-1, width).T)
