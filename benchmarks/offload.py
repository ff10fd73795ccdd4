"""torch's own loader under dsrun.torch.offload(): on Pillow, on tar shards, and on a memory map."""

from __future__ import annotations

import contextlib
import functools
import io
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import webdataset
from torch.utils.data import DataLoader

import dsrun.torch
from benchmarks import peers
from benchmarks.loaders import Measure, photo_folder, pillow_on_dsrun, rates_of
from benchmarks.python_workloads import BATCH, PHOTOS_IN_AN_EPOCH, Photos, decoded, samples_per_s
from benchmarks.results import Result

_SHARDS = 8
_MAP_BYTES = 400 << 20
_MB = 1 << 20


def _tar_shards(folder: Path) -> Any:
    """The samples of `Photos`, as a WebDataset."""
    paths = sorted(folder.glob("*.jpg"))
    shards = [str(folder / f"{shard}.tar") for shard in range(_SHARDS)]
    for first, shard in enumerate(shards):
        with webdataset.TarWriter(shard) as archive:
            for index in range(first, PHOTOS_IN_AN_EPOCH, _SHARDS):
                archive.write(
                    {"__key__": str(index), "jpg": paths[index % len(paths)].read_bytes()}
                )
    return webdataset.WebDataset(shards, shardshuffle=False).map(_from_tar)


def _from_tar(sample: dict[str, Any]) -> tuple[int, np.ndarray]:
    return int(sample["__key__"]), decoded(io.BytesIO(sample["jpg"]))


@contextlib.contextmanager
def _torchs_loader(make_dataset: Any, is_offloaded: bool) -> Iterator[Measure]:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(photo_folder())
        config = stack.enter_context(peers.service()) if is_offloaded else None
        dataset, photos = make_dataset(folder), Photos(folder)
        loader = DataLoader(dataset, BATCH, num_workers=peers.WORKERS, persistent_workers=True)

        def rate() -> float:
            with dsrun.torch.offload(config) if config else contextlib.nullcontext():
                return samples_per_s(loader, photos)

        rate()
        yield rate


def speeds(rounds: int) -> Iterator[Result]:
    sides = {"ours": functools.partial(_torchs_loader, Photos, True), "peer": pillow_on_dsrun}
    rates = rates_of(sides, rounds)
    yield Result("offload, Pillow", "images/s", rates["ours"], "DataLoader", rates["peer"], 0.95)
    sides = {name: functools.partial(_torchs_loader, _tar_shards, name == "ours") for name in rates}
    rates = rates_of(sides, rounds)
    yield Result("offload, tar shards", "images/s", rates["ours"], "torch", rates["peer"], 1.0)


class _Mapped:
    """Each sample is one value, and the memory that its process holds privately."""

    def __init__(self, path: Path) -> None:
        self._values = np.load(path, mmap_mode="r")

    def __len__(self) -> int:
        return 64

    def __getitem__(self, index: int) -> tuple[int, int]:
        return int(self._values[-1 - index]), psutil.Process().memory_full_info().uss


def _memory(path: Path, size: int) -> np.ndarray:
    """The trainer's and a runner's, in MB, while a loader reads a map of `size` bytes."""
    np.lib.format.open_memmap(path, "w+", np.uint8, (size,))[-64:] = range(64)
    loader = DataLoader(_Mapped(path), None, num_workers=peers.WORKERS)
    values, in_runners = zip(*loader)
    np.testing.assert_array_equal(values, range(63, -1, -1))
    return np.array([psutil.Process().memory_full_info().uss, max(in_runners)]) / _MB


def memory(rounds: int) -> Iterator[Result]:
    with (
        tempfile.TemporaryDirectory() as folder,
        peers.service() as config,
        dsrun.torch.offload(config, local_workers=0),
    ):
        small, large = Path(folder, "small.npy"), Path(folder, "large.npy")
        pairs = [(_memory(small, 64), _memory(large, _MAP_BYTES)) for _ in range(rounds)]
    added = [float(max(0.01, *(after - before))) for before, after in pairs]
    yield Result(
        "a 400 MB memory map, most added to a process", "MB", added, "limit", [50], None, 1
    )


def measure(rounds: int) -> Iterator[Result]:
    yield from speeds(rounds)
    yield from memory(rounds)
