"""A shuffle that takes constant memory: each position's index is computed on its own.

Saved states depend on this order, so it must never change.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from dsrun import randomness

_ROUNDS = 8
_FEWEST_HALF_BITS = 4  # A narrower network reaches some permutations far more often than others.
_BLOCK = 4096


def shuffled(length: int, seed: int, start: int = 0) -> Iterator[int]:
    """A permutation of range(length), from position `start` on."""
    half = max(_FEWEST_HALF_BITS, ((length - 1).bit_length() + 1) // 2)
    keys = [np.uint64(randomness.derive(seed, number)) for number in range(_ROUNDS)]
    for first in range(start, length, _BLOCK):
        values = np.arange(min(_BLOCK, length - first), dtype=np.uint64) + np.uint64(first)
        outside = np.arange(len(values))
        while len(outside):  # The network permutes a larger range, so go on until back inside.
            values[outside] = _feistel(values[outside], half, keys)
            outside = outside[values[outside] >= np.uint64(length)]
        yield from values.tolist()


def _feistel(values: np.ndarray, half: int, keys: list[np.uint64]) -> np.ndarray:
    """Permutes numbers of `2 * half` bits with a Feistel network, one round for each key."""
    shift, mask = np.uint64(half), np.uint64((1 << half) - 1)
    left, right = values >> shift, values & mask
    for key in keys:
        left, right = right, left ^ (_mixed(right ^ key) & mask)
    return left << shift | right


def _mixed(values: np.ndarray) -> np.ndarray:
    """Scrambles each number's bits, with the constants of SplitMix64."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    return values ^ values >> np.uint64(31)
