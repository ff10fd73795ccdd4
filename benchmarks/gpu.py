"""Trains a ResNet-50 beside a tuned torch loader, and checks pinned batches: `make bench-gpu`.

It needs a GPU, torchvision and at least 6 cores. An offloaded trainer keeps 4 of them, and a worker
runs on each other one. The tuned loader has them all. Each figure is one run after a warm-up.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torchvision
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

import dsrun.torch
from benchmarks.feed_side import Made, token_rows
from benchmarks.results import HEADING, Result
from dsrun.net.channel import Channel

Step = Callable[[Any], object]

_BATCH, _STEPS, _EPOCHS, _TRAINERS_CORES = 256, 20, 5, 4
_ALL_CORES = sorted(os.sched_getaffinity(0))
_TUNED = len(_ALL_CORES) - 2
_QUEUED_BATCHES, _STALL_CYCLES = 40, 10**8


class _Photos:
    """500x375 JPEGs of about 100 KB, under ImageNet's usual augmentation."""

    def __init__(self, paths: list[Path], length: int) -> None:
        self._paths, self._length = paths, length
        crop = transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()
        floats = transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)
        self._transform = transforms.Compose([*crop, *floats])

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[int, torch.Tensor]:
        with Image.open(self._paths[index % len(self._paths)]) as photo:
            return index % 1000, self._transform(photo.convert("RGB"))


def _write_photos(folder: Path) -> list[Path]:
    dice, paths = np.random.default_rng(0), [folder / f"{number}.jpg" for number in range(64)]
    for path in paths:
        blots = Image.fromarray(dice.integers(0, 256, (20, 28, 3), np.uint8)).resize((500, 375))
        grain = dice.normal(0, 12, (375, 500, 3))
        Image.fromarray((blots + grain).clip(0, 255).astype(np.uint8)).save(path, quality=92)
    return paths


def _resnet() -> Step:
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step(batch: Any) -> None:
        labels, images = (part.cuda(non_blocking=True) for part in batch)
        with torch.autocast("cuda", torch.bfloat16):
            scores = model(images.contiguous(memory_format=torch.channels_last))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(scores, labels).backward()
        optimizer.step()

    return step


@contextlib.contextmanager
def _on(cores: list[int]) -> Iterator[None]:
    """Threads and processes that are started meanwhile keep them."""
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, _ALL_CORES)


def _per_s(batches: Iterable[Any], step: Step, seconds: float = 4.0) -> float:
    iterator = iter(batches)
    for length_s in seconds / 2, seconds:
        step(next(iterator))
        torch.cuda.synchronize()
        steps, start = 0, time.perf_counter()
        while time.perf_counter() - start < length_s:
            step(next(iterator))
            steps += 1
        torch.cuda.synchronize()
    return steps / (time.perf_counter() - start)


def _short_epochs(loader: Iterable[Any], step: Step) -> tuple[float, float]:
    """Steps a second over whole epochs, and the usual time to an epoch's first batch."""
    firsts, begin = [], time.perf_counter()
    for _ in range(_EPOCHS):
        start = time.perf_counter()
        for number, batch in enumerate(loader):
            firsts += [time.perf_counter() - start] * (not number)
            step(batch)
        torch.cuda.synchronize()
    return _EPOCHS * _STEPS / (time.perf_counter() - begin), statistics.median(firsts)


def _floats(index: int) -> torch.Tensor:
    return torch.full((3, 224, 224), float(index))


def _check_under_a_deep_queue() -> None:
    """Each batch is dropped long before the GPU gets to its copy."""
    loader = DataLoader(Made(_QUEUED_BATCHES * 64, _floats), 64, num_workers=4, pin_memory=True)
    arrived = []
    for _, images in loader:
        if not images.is_pinned():
            raise AssertionError("A batch is not pinned.")
        torch.cuda._sleep(_STALL_CYCLES)
        arrived.append(torch.stack(images.cuda(non_blocking=True).flatten(1).aminmax(dim=1), 1))
    if torch.cat(arrived).tolist() != [[index, index] for index in range(len(loader.dataset))]:
        raise AssertionError("A batch was overwritten before it had been copied.")


def _over_tcp() -> Any:
    """The trainer offers no shared memory, as to another host."""
    return mock.patch.object(
        Channel, "is_local", property(lambda _: False, lambda *_: None), create=True
    )


def measure(paths: list[Path], config: Any) -> Iterator[Result]:
    @contextlib.contextmanager
    def offloaded(**options: Any) -> Iterator[None]:
        with _on(_ALL_CORES[:_TRAINERS_CORES]), dsrun.torch.offload(config, **options):
            yield

    def photos(workers: int, length: int = 10**6, **options: Any) -> Iterable[Any]:
        return DataLoader(
            _Photos(paths, length), _BATCH, True, num_workers=workers, pin_memory=True, **options
        )

    step, ready = _resnet(), [torch.zeros(_BATCH).long(), torch.rand(_BATCH, 3, 224, 224)]
    best = _per_s(itertools.repeat([part.pin_memory() for part in ready]), step, 2)
    with offloaded(required=True):  # Until the workers have imported torchvision.
        list(photos(4, _BATCH))

    with offloaded():
        ours = _per_s(photos(4), step)
    yield Result("ResNet-50, a long epoch", "steps/s", [ours], "no loading", [best], 0.95)

    rates = []
    for path in contextlib.nullcontext(), _over_tcp():
        with offloaded(local_workers=0), path:
            _check_under_a_deep_queue()
            loader = DataLoader(Made(10**7, _floats), _BATCH, num_workers=4, pin_memory=True)
            rates.append(_per_s(loader, lambda batch: batch[1].cuda(non_blocking=True), 3))
    yield Result(
        "154 MB pinned batches, checked", "batches/s", rates[:1], "TCP", rates[1:], 1, None, 2
    )

    for is_persistent in False, True:
        name = "epochs of 20 steps" + ", persistent" * is_persistent
        options = {"length": _STEPS * _BATCH, "persistent_workers": is_persistent}
        with offloaded():
            rate, first_s = _short_epochs(photos(4, **options), step)
        yield Result(name, "steps/s", [rate], "no loading", [best], 0.9, None, 0.97)
        theirs, their_first_s = _short_epochs(photos(_TUNED, **options), step)
        yield Result(name, "steps/s", [rate], "tuned torch", [theirs])
        firsts = [first_s], "tuned torch", [their_first_s]
        yield Result(f"{name}, the first batch", "s", *firsts, at_most=0.3, moonshot=0.1)

    def tokens(workers: int) -> float:
        return _per_s(DataLoader(Made(10**7, token_rows), 8, num_workers=workers), id, 2)

    with offloaded():
        rate = tokens(4)
    theirs = max(map(tokens, (2, 4, _TUNED)))
    yield Result(
        "8 rows of 1,024 tokens", "batches/s", [rate], "torch's best", [theirs], 2, None, 4
    )
    yield Result(
        "ResNet-50, a long epoch", "steps/s", [ours], "tuned torch", [_per_s(photos(_TUNED), step)]
    )
    with _on(_ALL_CORES[:_TRAINERS_CORES]):
        yield Result(
            "ResNet-50, a long epoch",
            "steps/s",
            [ours],
            "torch on 4 cores",
            [_per_s(photos(4), step)],
        )


def main() -> None:
    if not torch.cuda.is_available() or len(_ALL_CORES) < _TRAINERS_CORES + 2:
        sys.exit("This needs a GPU that torch can use, and at least 6 cores.")
    with contextlib.ExitStack() as stack:
        paths = _write_photos(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        with _on(others := _ALL_CORES[_TRAINERS_CORES:]):
            config = stack.enter_context(dsrun.start(len(others)))
        print(f"{torch.cuda.get_device_name()}, {len(_ALL_CORES)} cores\n\n{HEADING}")
        are_met = []
        for result in measure(paths, config):
            are_met.append(result.is_met)
            print(result.line(), flush=True)
    sys.exit(not all(are_met))


if __name__ == "__main__":
    main()
