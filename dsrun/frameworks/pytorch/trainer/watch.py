"""Importing this patches torch's DataLoader so that `dsrun advise` can measure it.

In the training process it times the loop around each loader. There and in torch's workers it times
the making of each batch. Afterwards a fork of the training process, the *examiner*, tries whether
the loader can be offloaded to a dsrun service.

`SESSION` decides when each of these happens, and writes the reports that `dsrun advise` reads. A
loader goes by a *key* in those. To time steps that never wait for data, the session may have a loop
take some batches early, which are then kept *ahead* in a queue on the iterator.
"""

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
from dsrun.frameworks.watching.loops import SESSION, Loop
from dsrun.net.messages import advice
from dsrun.net.messages.advice import Examined, LoopTimes
from dsrun.process import threads

# Tells a loader's workers its key. It is an environment variable because they may be spawned.
_KEY_VARIABLE = "DSRUN_WATCHED_LOADER"
_DEEPEST = 6  # Levels of containers in a batch that are searched for arrays.
_TRIED_BATCHES = 2  # For each worker, by the examiner.
_EXAMINER_TIMEOUT_S = 60

_loops: dict[Any, _TorchLoop] = {}
_loading: list[str] = []  # The keys of the loaders whose `next` is under way in this process.
_is_examiner = False


class _TorchLoop(Loop):
    """The timing of the training loop around a DataLoader.

    Loaders that are alike count as one, since a program may make a new one for each epoch.
    """

    loader: Any
    has_torchs_workers = False

    def may_read_ahead(self) -> bool:
        """Whether batches may be taken early: workers make them, in an order that can't change."""
        from dsrun.frameworks.pytorch.trainer.sampling import has_fixed_order

        return self.has_torchs_workers and (self.times.is_iterable or has_fixed_order(self.loader))

    def await_device(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def arrays_of(self, batch: Any, depth: int = _DEEPEST) -> list[int]:
        if isinstance(batch, torch.Tensor):
            return [batch.numel() * batch.element_size()]
        if isinstance(batch, (str, bytes)) or hasattr(type(batch), "nbytes"):
            return [getattr(batch, "nbytes", None) or len(batch)]
        if not depth:
            return []
        if not isinstance(batch, (list, tuple, Mapping)):
            batch = getattr(batch, "__dict__", ())
        parts = batch.values() if isinstance(batch, Mapping) else batch
        return [size for part in parts for size in self.arrays_of(part, depth - 1)]

    def examine(self) -> None:
        """Forks the examiner, so that the program's generators and samplers stay as they are.

        Ranks have the same loaders, so only the first process to claim a loader's key examines it.
        """
        if not SESSION.claim(self.times.key):
            return
        if pid := os.fork():
            wait = functools.partial(_await_examiner, pid, self.times.key)
            return SESSION.before_exit.append(threads.start("examiner", wait).join)
        try:
            _become_examiner()
            SESSION.write("examined", _try_offload(self.times.key, self.loader))
            os._exit(0)
        finally:
            os._exit(1)


def _await_examiner(pid: int, key: str) -> None:
    """Waits for the examiner, and reports that nothing is known if it has crashed or hung."""
    with contextlib.suppress(ChildProcessError):
        if os.waitpid(pid, 0)[1]:
            SESSION.write(f"{key}-examined", Examined(key, is_known=False))


def _become_examiner() -> None:
    """Makes this fork silent, limits its time, and keeps it from disturbing the trainer."""
    global _is_examiner
    _is_examiner = True
    gc.freeze()  # Or it might finalize the trainer's iterators, and so end their workers.
    for number in signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGALRM:
        signal.signal(number, signal.SIG_DFL)
    signal.alarm(_EXAMINER_TIMEOUT_S)
    torch.set_num_threads(1)  # The trainer's pool of threads would hang here.
    for standard in 1, 2:
        os.dup2(os.open(os.devnull, os.O_WRONLY), standard)


def _try_offload(key: str, loader: Any) -> Examined:
    """Reads a few batches through the small service of `dsrun advise`, and reports how it went.

    The loader is offloaded as it would be for training, with all of the usual checks.
    """
    from dsrun.frameworks.pytorch.trainer.offload import switch

    loader = copy.copy(loader)
    loader.pin_memory = False
    # Only a loader with workers can be offloaded, so this tries whether it could be if it had some.
    if not loader.num_workers:
        loader.num_workers, loader.prefetch_factor = 2, 2
    try:
        path = SESSION.folder / advice.SERVICE_CONFIG
        config = TfDataServiceConfig.read(path, wait_for_file_creation=True)
        switch.offload(config, local_workers=0, required=True)
        iterator = private.new_iterator(loader)
        for _ in range(_TRIED_BATCHES * loader.num_workers):
            # It stops at the pass's end, or once offloading has decided how the workers may share
            # batches.
            if next(iterator, iterator) is iterator or switch.record_of(loader).history.is_decided:
                break
    except Exception as error:
        # The error for a loader that must stay on this host gives its reason after these words.
        return Examined(key, str(error).partition("offload is required. ")[2] or repr(error))
    record = switch.record_of(loader)
    is_in_streams = private.is_iterable(loader) or bool(record.history.streams_because)
    return Examined(key, note=record.service.meter.note, is_in_streams=is_in_streams)


def _ignores_loaders() -> bool:
    """Whether this process is the examiner, or one of torch's workers.

    A loader inside a worker, like one inside another's dataset, is a part of the outer one's cost.
    """
    return _is_examiner or bool(torch.utils.data.get_worker_info())


def _note_iterator(iterator: Any, loader: Any) -> None:
    """Ties a loader's new iterator to the loop that times it, which is made if there is none."""
    from dsrun.frameworks.pytorch.trainer.offload.libraries import name_of

    # An iterator that is made during another loader's `next` belongs to that loader's dataset.
    if _ignores_loaders() or _loading:
        return
    length = None
    if not (is_iterable := private.is_iterable(loader)):
        with contextlib.suppress(TypeError, NotImplementedError):
            length = len(loader.dataset)
    workers, name = loader.num_workers, name_of(loader)
    if (kind := (name, length, getattr(loader, "batch_size", None), workers)) not in _loops:
        _loops[kind] = _TorchLoop(LoopTimes(f"torch{len(_loops)}", name, workers, is_iterable))
    loop = iterator._dsrun_loop = _loops[kind]
    loop.loader, loop.prefetched = loader, workers * loader.prefetch_factor if workers else 0
    loop.has_torchs_workers = type(iterator) is private.WorkersIterator
    iterator._dsrun_ahead = collections.deque()
    os.environ[_KEY_VARIABLE] = loop.times.key


def _timed_init(original: Callable[..., None], iterator: Any, *args: Any, **kwargs: Any) -> None:
    """Counts the time that torch takes to start its workers as a wait for the first batch."""
    start = time.perf_counter()
    original(iterator, *args, **kwargs)
    if loop := vars(iterator).get("_dsrun_loop"):
        loop.begin_pass(time.perf_counter() - start)


def _reset_ahead(original: Callable[..., None], iterator: Any, *args: Any, **kwargs: Any) -> None:
    """Drops the batches that were read ahead when an iterator is reused for another pass."""
    vars(iterator).get("_dsrun_ahead", []).clear()
    original(iterator, *args, **kwargs)


def _timed_next(original: Callable[[Any], Any], iterator: Any) -> Any:
    """Takes an iterator's next batch by way of its loop, which times that."""
    if not (loop := vars(iterator).get("_dsrun_loop")) or _ignores_loaders():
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
    """The one cost meter of a loader in a process. `pid` keeps a fork from using its parent's."""
    is_worker = bool(torch.utils.data.get_worker_info())
    meter = CostMeter(key, time.process_time if is_worker else time.thread_time)
    SESSION.keep_reporting(key, meter.cost)
    # A worker runs no atexit handlers, but does run multiprocessing's finalizers.
    if is_worker:
        multiprocessing.util.Finalize(None, SESSION.write_all, exitpriority=0)
    return meter


def _timed_fetch(original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
    """Makes a batch under its loader's cost meter, in a worker or in the training process."""
    if torch.utils.data.get_worker_info():
        key = os.environ.get(_KEY_VARIABLE)
    else:
        key = _loading[-1] if _loading else None
    if _is_examiner or not key:
        return original(fetcher, indices)
    return _meter(key, os.getpid()).call(original, fetcher, indices)


def _wrap(kind: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a method by `wrapper`, which gets the original as its first argument."""
    original = getattr(kind, name)
    setattr(kind, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


private.after_each_iterator(_note_iterator)
_wrap(private.WorkersIterator, "__init__", _timed_init)
_wrap(private.LoaderIterator, "_reset", _reset_ahead)
_wrap(private.LoaderIterator, "__next__", _timed_next)
for _kind in private.FETCHERS:
    _wrap(_kind, "fetch", _timed_fetch)
