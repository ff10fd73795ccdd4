"""Importing this makes `dsrun advise` see torch's loaders, in the trainer and in their workers."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import gc
import multiprocessing.util
import os
import signal
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from dsrun.config.service_config import TfDataServiceConfig
from dsrun.frameworks.pytorch import private
from dsrun.frameworks.watching.costs import CostMeter
from dsrun.frameworks.watching.loops import Loop
from dsrun.frameworks.watching.session import SESSION
from dsrun.net.messages import advice
from dsrun.net.messages.advice import Examined, LoopTimes
from dsrun.process import threads

_KEY_VARIABLE = "DSRUN_WATCHED_LOADER"  # For its workers, which may be spawned.
_DEEPEST, _TRIED_BATCHES = 6, 2
_LONGEST_S = 60

_loops: dict[Any, _TorchLoop] = {}
_loading: list[str] = []  # The keys of the loaders whose `next` is under way in this process.
_is_examiner = False


class _TorchLoop(Loop):
    """Loaders that are alike count as one, since a program may make a new one for each epoch."""

    loader: Any
    is_torchs_own = False

    def may_read_ahead(self) -> bool:
        from dsrun.frameworks.pytorch.offload.read_ahead import has_fixed_order

        return self.is_torchs_own and (self.times.is_iterable or has_fixed_order(self.loader))

    def await_device(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def arrays_of(self, batch: Any, depth: int = _DEEPEST) -> list[int]:
        if isinstance(batch, torch.Tensor):
            return [batch.numel() * batch.element_size()]
        if isinstance(batch, (str, bytes)) or hasattr(type(batch), "nbytes"):
            return [getattr(batch, "nbytes", None) or len(batch)]
        parts = (
            batch if isinstance(batch, (list, tuple, Mapping)) else getattr(batch, "__dict__", ())
        )
        parts = parts.values() if isinstance(parts, Mapping) else parts
        return [
            size for part in (parts if depth else ()) for size in self.arrays_of(part, depth - 1)
        ]

    def examine(self) -> None:
        """In a fork, so that the program's generators and samplers stay as they are."""
        if not SESSION.claim(self.times.key):
            return
        if pid := os.fork():
            thread = threads.start("examiner", functools.partial(_await, pid, self.times.key))
            return SESSION.before_exit.append(thread.join)
        try:
            _become_examiner()
            SESSION.write("examined", _examined(self.times.key, self.loader))
            os._exit(0)
        finally:
            os._exit(1)


def _await(pid: int, key: str) -> None:
    with contextlib.suppress(ChildProcessError):
        if os.waitpid(pid, 0)[1]:
            SESSION.write(f"{key}-examined", Examined(key, is_known=False))


def _become_examiner() -> None:
    global _is_examiner
    _is_examiner = True
    gc.freeze()  # Or it might finalize the trainer's iterators, and so end their workers.
    for number in signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGALRM:
        signal.signal(number, signal.SIG_DFL)
    signal.alarm(_LONGEST_S)
    torch.set_num_threads(1)  # The trainer's pool of threads would hang here.
    for standard in 1, 2:
        os.dup2(os.open(os.devnull, os.O_WRONLY), standard)


def _examined(key: str, loader: Any) -> Examined:
    """Offloads it to the launcher's small service, with all of the usual checks."""
    from dsrun.frameworks.pytorch.offload import switch

    loader = copy.copy(loader)
    loader.pin_memory = False
    if not loader.num_workers:
        loader.num_workers, loader.prefetch_factor = 2, 2
    try:
        path = SESSION.folder / advice.SERVICE_CONFIG
        config = TfDataServiceConfig.read(path, wait_for_file_creation=True)
        switch.offload(config, local_workers=0, required=True)
        iterator = private.new_iterator(loader)
        for _ in range(_TRIED_BATCHES * loader.num_workers):
            if next(iterator, iterator) is iterator or switch.known_of(loader).verdicts:
                break
    except Exception as error:
        return Examined(key, str(error).partition("offload is required. ")[2] or repr(error))
    known = switch.known_of(loader)
    is_in_streams = private.is_iterable(loader) or any(known.verdicts)
    return Examined(key, note=known.service.meter.note, is_in_streams=is_in_streams)


def _is_idle() -> bool:
    """A loader inside a worker, or inside another one's dataset, is a part of that one's cost."""
    return _is_examiner or bool(torch.utils.data.get_worker_info())


def _note_iterator(iterator: Any, loader: Any) -> None:
    from dsrun.frameworks.pytorch.offload.libraries import name_of

    if _is_idle() or _loading:
        return
    length = None
    if not (is_iterable := private.is_iterable(loader)):
        with contextlib.suppress(TypeError, NotImplementedError):
            length = len(loader.dataset)
    workers, name = loader.num_workers, name_of(loader)
    if (kind := (name, length, getattr(loader, "batch_size", None), workers)) not in _loops:
        _loops[kind] = _TorchLoop(LoopTimes(f"torch{len(_loops)}", name, workers, is_iterable))
    loop = iterator._dsrun_loop = _loops[kind]
    loop.loader, loop.prefetched = loader, workers and workers * loader.prefetch_factor
    loop.is_torchs_own = type(iterator) is private.WorkersIterator
    iterator._dsrun_ahead = collections.deque()
    os.environ[_KEY_VARIABLE] = loop.times.key


def _start(original: Callable[..., None], iterator: Any, *arguments: Any, **options: Any) -> None:
    start = time.perf_counter()
    original(iterator, *arguments, **options)
    if loop := vars(iterator).get("_dsrun_loop"):
        loop.begin_pass(time.perf_counter() - start)


def _reset(original: Callable[..., None], iterator: Any, *arguments: Any, **options: Any) -> None:
    vars(iterator).get("_dsrun_ahead", []).clear()
    original(iterator, *arguments, **options)


def _next(original: Callable[[Any], Any], iterator: Any) -> Any:
    if not (loop := vars(iterator).get("_dsrun_loop")) or _is_idle():
        return original(iterator)

    def pull() -> Any:
        _loading.append(loop.times.key)
        try:
            return original(iterator)
        finally:
            _loading.pop()

    if private.is_at_start(iterator) and not iterator._dsrun_ahead:
        loop.begin_pass()
    return loop.next(pull, iterator._dsrun_ahead)


@functools.cache
def _meter(key: str, pid: int) -> CostMeter:
    is_worker = bool(torch.utils.data.get_worker_info())
    meter = CostMeter(key, time.process_time if is_worker else time.thread_time)
    SESSION.keep_reporting(key, meter.cost)
    if is_worker:  # Which runs no exit handler but multiprocessing's.
        multiprocessing.util.Finalize(None, SESSION.write_all, exitpriority=0)
    return meter


def _fetch(original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
    is_worker = bool(torch.utils.data.get_worker_info())
    key = os.environ.get(_KEY_VARIABLE) if is_worker else next(iter(_loading[-1:]), None)
    if _is_examiner or not key:
        return original(fetcher, indices)
    return _meter(key, os.getpid()).call(original, fetcher, indices)


def _wrap(kind: type, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(kind, name)
    setattr(kind, name, lambda *arguments, **options: wrapper(original, *arguments, **options))


private.after_each_iterator(_note_iterator)
_wrap(private.WorkersIterator, "__init__", _start)
_wrap(private.LoaderIterator, "_reset", _reset)
_wrap(private.LoaderIterator, "__next__", _next)
for _kind in private.FETCHERS:
    _wrap(_kind, "fetch", _fetch)
