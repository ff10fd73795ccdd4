"""The runners of one offloaded loader. They outlast its passes, and so keep their imports."""

from __future__ import annotations

import itertools
import logging
from typing import Any

import torch.utils.data

from dsrun.client.loaders.split_stream import SplitStream
from dsrun.client.target import LoaderTarget
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import PipelineError
from dsrun.frameworks.python.packing import Packer, PythonTask
from dsrun.frameworks.pytorch import private
from dsrun.frameworks.pytorch.iterables.fetcher import Batching
from dsrun.frameworks.pytorch.iterables.stream_reader import say_if_workers_idle
from dsrun.frameworks.pytorch.iterables.stream_task import StreamTask
from dsrun.frameworks.pytorch.map_tasks import OffloadedTask
from dsrun.frameworks.pytorch.offload.read_ahead import Verdict
from dsrun.frameworks.pytorch.service_dataset import ServiceDataset
from dsrun.net.payload import TaskPayload
from dsrun.process import templates

log = logging.getLogger("dsrun")

_DATAPIPES = torch.utils.data.IterDataPipe, torch.utils.data.MapDataPipe

_warned: set[str] = set()


class LoaderRunners:
    """It must not refer to its loader, with which it ends."""

    def __init__(self, config: TfDataServiceConfig, chosen: object) -> None:
        """`chosen` is how the user named the service."""
        self.chosen, self.sampler_verdict = chosen, Verdict()
        self.count_pass = itertools.count().__next__
        self._target = LoaderTarget(config, None, None)
        self._packer = Packer("the dataset", config.key, templates.TORCH)
        self._stream: SplitStream | None = None
        self._refused: bytes | None = None  # The pickle that no runner could load.

    def try_open(self, loader: Any, state_every: int = 0) -> SplitStream | None:
        """None where the loader must stay local. That is known before any number is drawn."""
        if isinstance(loader.dataset, _DATAPIPES):
            return stay_local(loader, "DataPipes are divided by torch's own workers.")
        is_first = self._stream is None
        try:
            payload = self._packer.pack(_task(loader, state_every))
        except PipelineError as error:
            return stay_local(loader, str(error))
        if ServiceDataset in payload.codec.classes or payload.data == self._refused:
            return None
        # torch forks anew for each pass, so neither of these may see what the last one did.
        needs_fresh_copy = loader.worker_init_fn or is_iterable(loader)
        if self._stream and self._stream.payload == payload and not needs_fresh_copy:
            payload = self._stream.payload
        try:
            stream = self._reopen(loader, payload)
            stream.wait_loaded()
        except PipelineError as error:
            self._refused = payload.data
            return stay_local(loader, str(error).partition("\n\nOn the worker:")[0])
        self._refused = None
        if is_first and is_iterable(loader):
            say_if_workers_idle(stream)
        return stream

    def _reopen(self, loader: Any, payload: TaskPayload) -> SplitStream:
        name, lanes = type(loader.dataset).__name__, loader.num_workers * is_iterable(loader)
        self._stream = SplitStream.reusing(self._stream, self._target.find(), payload, name, lanes)
        return self._stream

    def reopen_persistent(self, loader: Any, stream: SplitStream) -> SplitStream:
        """Persistent workers see no change to the dataset, except in shared memory."""
        has_shared = bool(stream.payload.shared)
        payload = self._packer.pack(_task(loader, 0)) if has_shared else stream.payload
        return self._reopen(loader, payload)


def is_iterable(loader: Any) -> bool:
    return isinstance(loader.dataset, torch.utils.data.IterableDataset)


def stay_local(loader: Any, why: str) -> Any:
    text = f"A loader of a {type(loader.dataset).__name__} stays on this host. {why}"
    if text not in _warned:
        _warned.add(text)
        log.warning("%s", text)


def _task(loader: Any, state_every: int) -> PythonTask:
    dataset, collate, start = loader.dataset, loader.collate_fn, loader.worker_init_fn
    is_batched, workers = private.is_batched(loader), loader.num_workers
    if not is_iterable(loader):
        return OffloadedTask(dataset, collate, is_batched, False, start, workers)
    batching = Batching(loader.batch_size if is_batched else None, loader.drop_last)
    return StreamTask(dataset, collate, start, batching, workers, state_every)
