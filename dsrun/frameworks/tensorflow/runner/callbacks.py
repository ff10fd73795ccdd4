"""The Python functions through which planned graphs in a worker talk to the coordinator."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from dsrun.errors import DsrunError
from dsrun.frameworks.tensorflow.private import register_callback
from dsrun.frameworks.tensorflow.runner import masks
from dsrun.net.calls import Connection
from dsrun.process.spawning import Request

MASK = "dsrun_mask"
IS_OPEN = "dsrun_is_open"
KEEP_BATCH = "dsrun_keep_batch"
CONSTANT = "dsrun_constant"
# The constant that holds a graph's `task`: "epoch/part", or the epoch alone where TensorFlow's own
# worker runs the graph.
TASK_NODE = "dsrun_epoch"

log = logging.getLogger("dsrun")


class Gates:
    """Make one in a worker process, before any graph runs."""

    def __init__(self, request: Request) -> None:
        self._life = request.life
        self._coordinator = Connection(request.config)
        self._passes: dict[str, dict[int, Iterator[np.ndarray]]] = {}
        self._marks: dict[str, dict[int, tuple[int, int]]] = {}
        register_callback(MASK, self._mask)
        register_callback(IS_OPEN, self._is_open)
        register_callback(KEEP_BATCH, self._keep_batch)

    def ask(self, method: str, **params: Any) -> dict[str, Any]:
        try:
            return self._coordinator.call(method, life=self._life, **params)
        except DsrunError as error:
            # An exception would be swallowed by ignore_errors(), and with it a piece of the epoch.
            log.error("This worker lost its coordinator: %s", error)
            os._exit(1)

    def tasks(self) -> set[str]:
        return set(self._passes.copy())

    def marks(self, task: str) -> dict[int, tuple[int, int]]:
        """For each gate, the pass and the position up to which this task has been given work."""
        return self._marks.get(task, {}).copy()

    def forget(self, task: str) -> None:
        self._passes.pop(task, None)
        self._marks.pop(task, None)

    def _mask(self, call: np.ndarray, task: bytes, gate: np.ndarray) -> list[Any]:
        """Whether the epoch is still read, and which of the next positions are this task's."""
        name, number = task.decode(), int(gate[0])
        passes = self._passes.setdefault(name, {})
        if call == 0 or number not in passes:
            passes[number] = self._pass(name, *map(int, gate))
        mask = next(passes[number], None)
        return [False, np.zeros(0, bool)] if mask is None else [True, mask]

    def _pass(
        self, task: str, gate: int, unit: int, dealt: int, total: int, largest: int
    ) -> Iterator[np.ndarray]:
        where = {"task": task, "gate": gate}
        start = self.ask("enter", **where, unit=unit, dealt=dealt, total=total, largest=largest)
        if not start:
            return
        marks = self._marks.setdefault(task, {})
        marks[gate] = start["number"], start["dealt"]

        def claim() -> tuple[int, int] | None:
            if piece := self.ask("claim", **where).get("piece"):
                marks[gate] = start["number"], piece[1]
            return piece

        yield from masks.masks(start, unit, claim)

    def _is_open(self, task: bytes) -> bool:
        return self.ask("has_work", task=task.decode())["has_work"]

    def _keep_batch(self, task: bytes, size: np.ndarray, keep: np.ndarray) -> bool:
        """Report a batch that drop_remainder drops."""
        if not keep:
            self.ask("dropped", task=task.decode(), count=int(size))
        return bool(keep)
