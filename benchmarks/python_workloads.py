"""The datasets that the Python loaders are measured on, and one measurement."""

from __future__ import annotations

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

BATCH = 32
PHOTOS_IN_AN_EPOCH = 64 * BATCH
_WARM_UP_PART = 0.25
FED_BATCH, FED_STEPS, _STEP_S = 8, 60, 0.02  # So one worker is eight times too slow.


class Photos:
    """The JPEGs of `photos.write`, decoded and resized by Pillow, as floats."""

    def __init__(self, folder: Path) -> None:
        self._paths = sorted(map(str, folder.glob("*.jpg")))

    def __len__(self) -> int:
        return PHOTOS_IN_AN_EPOCH

    def __getitem__(self, index: int) -> tuple[int, np.ndarray]:
        return index, decoded(self._paths[index % len(self._paths)])


def decoded(file: Any) -> np.ndarray:
    with Image.open(file) as photo:
        small = photo.convert("RGB").resize((224, 224), Image.BILINEAR)
    return np.asarray(small, np.float32) / 255


class Waiting:
    """As a dataset in remote storage is: 20 ms a sample, and no work."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[int, np.ndarray]:
        time.sleep(0.02)
        return index, np.full(8, index)


def samples_per_s(batches: Iterable[Any], dataset: Photos | Waiting) -> float:
    """The rate of one epoch after its start. Every index and the last sample are checked."""
    seen: list[int] = []
    for indices, values in batches:  # noqa: B007 - The last values are checked.
        end = time.perf_counter()
        seen += indices.tolist()
        if len(seen) <= _WARM_UP_PART * len(dataset):
            start, skipped = end, len(seen)
    np.testing.assert_array_equal(sorted(seen), range(len(dataset)))
    np.testing.assert_array_equal(np.asarray(values[-1]), dataset[seen[-1]][1])
    return (len(seen) - skipped) / (end - start)


def idle_share(batches: Iterable[Any], dataset: Waiting) -> float:
    """The percentage of its time in which a trainer waits for data. Its step is a 20 ms wait."""
    stepping_s = []

    def trained() -> Iterable[Any]:
        for batch in batches:
            yield batch
            start = time.perf_counter()
            time.sleep(_STEP_S)
            stepping_s.append(time.perf_counter() - start)

    steps_per_s = samples_per_s(trained(), dataset) / FED_BATCH
    return 100 * max(0.0, 1 - steps_per_s * float(np.mean(stepping_s)))
