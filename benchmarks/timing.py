"""One measurement of one dataset."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

_WARM_UP_S = 1.0
_WARM_UP_STEPS = 20  # More than all the buffers between a worker and the trainer hold.
_MEASURE_S = 3.0


def elements_per_s(dataset: tf.data.Dataset, check: Callable[[Any], None]) -> float:
    """The steady rate. Warm-up elements and the last are checked, outside the measured time."""
    iterator = iter(dataset)
    for _ in range(_WARM_UP_STEPS):
        check(next(iterator))
    start = time.perf_counter()
    while time.perf_counter() - start < _WARM_UP_S:  # Drains what piled up during the checks.
        next(iterator)
    steps, start = 0, time.perf_counter()
    while (elapsed_s := time.perf_counter() - start) < _MEASURE_S:
        element = next(iterator)
        steps += 1
    check(element)
    return steps / elapsed_s


def epoch_s(dataset: tf.data.Dataset, expected: list[int]) -> float:
    """The time of a whole epoch, after one for warm-up."""
    list(dataset)
    start = time.perf_counter()
    elements = list(dataset)
    elapsed_s = time.perf_counter() - start
    if sorted(map(int, elements)) != expected:
        raise AssertionError(f"The epoch held {elements}.")
    return elapsed_s
