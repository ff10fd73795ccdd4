"""A trainer that has only torch. It runs one workload, and prints its figures as JSON.

Its arguments are the workload's name and its options as JSON. `side` is "torch", "offload" or
"DataLoader", and `config` is the service of the last two.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

import dsrun.torch
from benchmarks.python_workloads import decoded

Load = Callable[..., Any]
Figures = dict[str, float]

# Those of a ResNet-50 on an H100.
_BATCH, _STEP_S, _SAMPLE_S = 256, 0.066, 0.0035
_MEAN, _STD = (
    np.float32([[[0.485]], [[0.456]], [[0.406]]]),
    np.float32([[[0.229]], [[0.224]], [[0.225]]]),
)


class Made:
    """Each sample is its index, and what `make` gives after a wait."""

    def __init__(self, length: int, make: Callable[[int], Any], wait_s: float = 0.0) -> None:
        self._length, self._make, self._wait_s = length, make, wait_s

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[int, Any]:
        if self._wait_s:
            time.sleep(self._wait_s)
        return index, self._make(index)


def _checked(batches: Iterable[Any]) -> Iterator[Any]:
    seen = 0
    for indices, values in batches:
        assert indices[0] == seen, (indices[0], seen)
        seen += len(indices)
        yield values


def _steady(batches: Iterable[Any], warm_up_s: float, measure_s: float = 3.0) -> Figures:
    iterator = _checked(batches)
    for seconds in warm_up_s, measure_s:
        next(iterator)
        steps, start, cpu_s = 0, time.perf_counter(), time.process_time()
        while (took_s := time.perf_counter() - start) < seconds:
            next(iterator)
            steps += 1
    return {"batches/s": steps / took_s, "cpu ms": 1e3 * (time.process_time() - cpu_s) / steps}


def short_epochs(load: Load, **options: Any) -> Figures:
    """Epochs of 20 steps. The samples are random, and small, since two cores have to move them."""
    dataset = Made(20 * _BATCH, lambda _: torch.rand(3, 16, 16), _SAMPLE_S)
    loader, firsts, busy_s = load(dataset, _BATCH, **options), [], 0.0
    begin = time.perf_counter()
    for _ in range(options.get("epochs", 10)):
        start = time.perf_counter()
        for step, _ in enumerate(_checked(loader)):
            now = time.perf_counter()
            firsts += [now - start] * (not step)
            time.sleep(_STEP_S)
            busy_s += time.perf_counter() - now
    took_s = time.perf_counter() - begin
    return {"busy %": 100 * busy_s / took_s, "first s": statistics.median(firsts)}


def added_memory(load: Load, **options: Any) -> Figures:
    """The trainer's own and the host's shared memory, in which both sides' batches wait."""

    def used() -> int:
        own = psutil.Process().memory_info()
        return own.rss - own.shared + psutil.virtual_memory().shared

    dataset = Made(40 * _BATCH, lambda index: torch.full((3, 224, 224), float(index)), _SAMPLE_S)
    most = before = used()
    for _ in _checked(load(dataset, _BATCH, **options)):
        time.sleep(4 * _STEP_S)  # Which all sides keep up with.
        most = max(most, used())
    return {"MB": (most - before) / 1e6}


def strings(load: Load, service_pid: int = 0, **options: Any) -> Figures:
    """What loading adds to all processes late in an epoch, where each sample is a short wait."""
    names = [f"{number:0100d}" for number in range(1_270_000)]  # 200 MB.

    def used() -> int:
        tops = [psutil.Process(), *([psutil.Process(service_pid)] if service_pid else [])]
        total = 0
        for process in (one for top in tops for one in (top, *top.children(recursive=True))):
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
        return total

    dataset = Made(len(names), lambda index: len(names[index]), 1e-5)
    loader, before = load(dataset, 256, shuffle=True, **options), used()
    late = itertools.islice(loader, len(loader) * 3 // 4, len(loader) - 100, len(loader) // 20)
    return {"MB": statistics.mean(used() - before for _ in late) / 1e6}


def token_rows(index: int) -> dict[str, torch.Tensor]:
    ids = np.arange(index, index + 1024)
    return {"input_ids": torch.from_numpy(ids), "labels": torch.from_numpy(ids + 1)}


def tokens(load: Load, **options: Any) -> Figures:
    return _steady(load(Made(10**7, token_rows), 8, **options), 2.0)


def waiting(load: Load, **options: Any) -> Figures:
    figures = _steady(load(Made(10**7, lambda index: np.full(8, index), 0.05), 32, **options), 8.0)
    return {"samples/s": 32 * figures["batches/s"]}


def normalised(load: Load, folder: str, **options: Any) -> Figures:
    """Photos as torchvision's ToTensor and Normalize leave them.

    They are made beforehand, since two cores could not decode as many as the link carries.
    """
    planes = (decoded(str(path)).transpose(2, 0, 1) for path in sorted(Path(folder).glob("*.jpg")))
    photos = [np.ascontiguousarray((one - _MEAN) / _STD) for one in itertools.islice(planes, 64)]
    loader = load(Made(10**7, lambda index: photos[index % len(photos)]), 32, **options)
    figures = _steady(loader, 2.0, 5.0)
    assert next(iter(loader))[1][31].numpy().tobytes() == photos[31].tobytes()
    return {"images/s": 32 * figures["batches/s"]}


def main(workload: str, text: str) -> None:
    options = json.loads(text)
    side, config = options.pop("side"), options.pop("config", None)
    if options.pop("is_raw", False):
        from dsrun.net.compression import LinkSpeed

        LinkSpeed.s_per_byte = 0.0  # Runners then take the link for one on which nothing pays.

    def load(dataset: Any, size: int, epochs: int = 0, **more: Any) -> Any:
        if side == "DataLoader":
            return dsrun.torch.DataLoader(dataset, size, compute_config=config, **more)
        return torch.utils.data.DataLoader(dataset, size, **more)

    with dsrun.torch.offload(config) if side == "offload" else contextlib.nullcontext():
        print(json.dumps(globals()[workload](load, **options)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
