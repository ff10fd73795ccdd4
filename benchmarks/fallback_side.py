"""A trainer that has only torch. For each line of input, it measures once and prints the figure."""

from __future__ import annotations

import contextlib
import json
import sys
import time
from pathlib import Path
from unittest import mock

from torch.utils.data import DataLoader

import dsrun.torch
from benchmarks.python_workloads import BATCH, Photos
from dsrun.client.loaders.checked import CheckedRunners
from dsrun.frameworks.pytorch.trainer.offload.runners import LoaderRunners

_WORKERS = 2


class _Epoch(Photos):
    """Long enough to have two of the checks that come every hundred batches."""

    def __len__(self) -> int:
        return 220 * BATCH


def _without_checks() -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for kind, name in (
        (CheckedRunners, "_compare_host"),
        (CheckedRunners, "_first_reading"),
        (CheckedRunners, "_check_again"),
    ):
        stack.enter_context(mock.patch.object(kind, name, lambda *_: None))
    stack.enter_context(mock.patch.object(LoaderRunners, "decide", lambda *_: ""))
    return stack


def main(folder: str) -> None:
    loaders: dict[str, DataLoader[object]] = {}
    for line in sys.stdin:
        figure, name, config = json.loads(line)
        loader = loaders.setdefault(
            name, DataLoader(_Epoch(Path(folder)), BATCH, num_workers=_WORKERS)
        )
        with contextlib.ExitStack() as stack:
            if config:
                stack.enter_context(dsrun.torch.offload(config))
            if name == "unchecked":
                stack.enter_context(_without_checks())
            start, iterator = time.perf_counter(), iter(loader)
            seen = next(iterator)[0].tolist()
            if figure == "first":
                print(time.perf_counter() - start, flush=True)
                del iterator, loaders[name]
                continue
            for number, (indices, _) in enumerate(iterator):
                seen += indices.tolist()
                if figure == "through a kill" and number == 40:
                    print(0, flush=True)  # Now is the time.
                    start, skipped = time.perf_counter(), len(seen)
            assert seen == list(range(len(loader.dataset)))
            count = len(seen) - (skipped if figure == "through a kill" else 0)
            print(count / (time.perf_counter() - start), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
