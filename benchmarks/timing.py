"""One measurement of one dataset."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

CHECKED = 3
_SETTLE_S = 0.5


@dataclasses.dataclass(frozen=True)
class Rate:
    per_s: float
    cpu_s_each: float  # In this process.


def rate(
    dataset: Iterable[Any],
    check: Callable[[Any], None],
    measure_s: float = 3.0,
    warm_up_s: float = 1.0,
) -> Rate:
    """The steady rate. The first elements and the last are checked, outside the measured time."""
    iterator = iter(dataset)
    for _ in range(CHECKED):
        check(next(iterator))
    start = time.perf_counter()
    while time.perf_counter() - start < warm_up_s:  # Drains what piled up during the checks.
        next(iterator)
    steps, start, cpu_s = 0, time.perf_counter(), time.process_time()
    while (elapsed_s := time.perf_counter() - start) < measure_s:
        element = next(iterator)
        steps += 1
    measured = Rate(steps / elapsed_s, (time.process_time() - cpu_s) / steps)
    check(element)
    del iterator
    time.sleep(_SETTLE_S)  # Workers fill their buffers, which is not for the next side to pay.
    return measured


def epoch_s(dataset: tf.data.Dataset, expected: list[int]) -> float:
    """The time of a whole epoch, after one for warm-up."""
    list(dataset)
    start = time.perf_counter()
    elements = list(dataset)
    elapsed_s = time.perf_counter() - start
    if sorted(map(int, elements)) != expected:
        raise AssertionError(f"The epoch held {elements}.")
    return elapsed_s
