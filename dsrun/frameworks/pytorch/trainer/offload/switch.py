"""dsrun.torch.offload: patches torch, and decides for each loader whether the service loads it.

Whenever a DataLoader makes torch's iterator with workers, it gets an offloaded iterator instead,
unless something stands in the way. Such a loader *stays local*: torch's own workers load it.

A *pass* is one iteration over a loader. A loader's *record* is what offloading keeps of it between
passes, and its *meter* counts its batches for the summary at the program's end.
"""

from __future__ import annotations

import functools
import logging
import os
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch.utils.data

from dsrun import randomness
from dsrun.client import states
from dsrun.client.target import LoaderTarget, Target
from dsrun.config import discovery, offload_options
from dsrun.config.service_config import CONFIG_VARIABLE, TfDataServiceConfig
from dsrun.frameworks.imports import when_imported
from dsrun.frameworks.pytorch import private
from dsrun.frameworks.pytorch.trainer import sampling
from dsrun.frameworks.pytorch.trainer.offload import iterators, libraries, summary
from dsrun.frameworks.pytorch.trainer.offload.iterators import OffloadedIterator
from dsrun.frameworks.pytorch.trainer.offload.runners import OffloadedLoader, stays_local
from dsrun.frameworks.pytorch.trainer.service_dataset import ServiceDataset
from dsrun.net.messages.trainers import Meter

log = logging.getLogger("dsrun")

_TORCHDATA = "torchdata.stateful_dataloader.stateful_dataloader"
_DATAPIPES = torch.utils.data.IterDataPipe, torch.utils.data.MapDataPipe

_active: list[Offload] = []  # The last one is in force.
# The records of offloaded loaders and the meters of local ones. They go by the loader's id, since a
# loader may not be hashable.
_offloaded: dict[int, OffloadedLoader] = {}
_local_meters: dict[int, Meter] = {}


def offload(
    compute_config: TfDataServiceConfig | str | os.PathLike[str] | None = None,
    *,
    local_workers: int | None = None,
    required: bool = False,
) -> Offload:
    """From now on, each `torch.utils.data.DataLoader` with workers loads on the service.

    It stays torch's loader, with torch's samples in torch's order. As a `with` block, this holds
    for the passes that begin inside it. With no service configured, torch loads as usual.

    Args:
        compute_config: The service: a config, its path, or None for the DSRUN_CONFIG variable.
        local_workers: How many forks of this process may load while the service is slow, by
            default the loader's num_workers. With 0 they only check, and take over if they must.
        required: Raise PipelineError where a loader would stay local.
    """
    if local_workers is not None:
        local_workers = states.whole("local_workers", local_workers)
    if compute_config is not None or required:
        discovery.resolve_config(compute_config)
    elif not discovery.is_configured():
        log.warning("%s names no dsrun service, so torch loads as usual.", CONFIG_VARIABLE)
    if isinstance(compute_config, (str, os.PathLike)):
        compute_config = os.path.abspath(compute_config)
    _active.append(Offload(compute_config, local_workers, bool(required)))
    return _active[-1]


def offload_by_default() -> None:
    """Turns offloading on for `--offload`. The program's own calls of `offload` take precedence."""
    _active.insert(0, Offload(None, None, False))


class Offload:
    """One call of `offload`, which is in force until the end of its `with` block, if it has one."""

    def __init__(
        self, config: TfDataServiceConfig | str | None, local_workers: int | None, required: bool
    ) -> None:
        self._config, launched = config, offload_options.from_environment()
        local_workers = launched.local_workers if local_workers is None else local_workers
        self.options = offload_options.OffloadOptions(
            local_workers, required or launched.is_required
        )
        _install()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if self in _active:
            _active.remove(self)

    @property
    def has_service(self) -> bool:
        return self._config is not None or discovery.is_configured()

    def ensure_record(self, loader: Any) -> OffloadedLoader:
        """Returns the loader's record. It is made anew if the config, options or pid change."""
        named = self._config or os.environ.get(CONFIG_VARIABLE)
        record, key = _offloaded.get(id(loader)), (named, self.options, os.getpid())
        if record is None:
            weakref.finalize(loader, _offloaded.pop, id(loader), None)
        if record is None or record.key != key:
            find = functools.partial(_find_service, self._config)
            name = libraries.name_of(loader)
            _offloaded[id(loader)] = OffloadedLoader(name, find, self.options, key)
        return _offloaded[id(loader)]


def record_of(loader: Any) -> OffloadedLoader:
    """What is kept between passes of a loader that has been offloaded."""
    return _offloaded[id(loader)]


def _find_service(config: TfDataServiceConfig | str | None) -> Target:
    """Reads the config anew, since another service may have replaced one that was lost."""
    return LoaderTarget(config, None, None).find()


def _is_on() -> bool:
    """Whether loaders are to be offloaded here.

    A loader that a dataset uses inside a worker is never offloaded.
    """
    return bool(_active) and _active[-1].has_service and not torch.utils.data.get_worker_info()


@functools.cache
def _install() -> None:
    """Patches torch, torchdata and batchgenerators, once. The patches obey `_is_on`."""
    # torch warns of more workers than this host has cores, which does not matter on the service.
    check = torch.utils.data.DataLoader.check_worker_number_rationality
    torch.utils.data.DataLoader.check_worker_number_rationality = lambda it: _is_on() or check(it)
    # The iterator is patched, and not the loader: accelerate replaces a loader with a plain one,
    # and fastai and litdata make the iterator themselves.
    private.WorkersIterator.__new__ = staticmethod(_new_iterator)
    libraries.offload_augmenters(_is_on)
    private.after_each_iterator(_note_if_local)
    when_imported(_TORCHDATA, _install_in_torchdata)


def _new_iterator(kind: Any, loader: Any = None, *others: Any, **options: Any) -> Any:
    """The `__new__` of torch's iterator with workers. It gives an offloaded one where it can."""
    # A call with other arguments than torch's own, as from a copy or a subclass, is left alone.
    if loader is None or others or options or libraries.manages_workers(kind):
        return object.__new__(kind)
    return _choose_iterator(
        functools.partial(iterators.make, kind), loader, lambda _: object.__new__(kind)
    )


def _install_in_torchdata() -> None:
    kind = sys.modules[_TORCHDATA].StatefulDataLoader
    private.wrap_get_iterator(kind, functools.partial(_choose_iterator, _stateful_iterator))


def _choose_iterator(
    offloaded: Callable[..., Any], loader: Any, local: Callable[[Any], Any]
) -> Any:
    """Returns `offloaded(loader, its_record)` if the loader can be offloaded, or `local(loader)`.

    A loader that spawns its workers is first tried in a fork. If that fails, the random draws and
    the loaded state that the attempt has used up are put back.
    """
    if not (loader.num_workers and _is_on()) or _obstacle(loader):
        return local(loader)
    record, context = _active[-1].ensure_record(loader), loader.multiprocessing_context
    if not context or context.get_start_method() == "fork":
        return offloaded(loader, record)
    # Workers that are spawned can do what a fork can't, above all use the GPU.
    own = sampling.generators_of(sampling.samplers_of(loader), loader.generator)
    draws, saved = randomness.save_all(own), getattr(loader, "next_iter_state", None)
    iterator = offloaded(loader, record)
    if not (failure := iterator.runners.provider.failure_in_a_fork()):
        return iterator
    record.needs_torch_because = (
        f"It needs its spawned workers: a fork fails with {failure.summary}"
    )
    iterator.runners.close()
    randomness.restore_all(draws, own)
    if saved:
        loader.next_iter_state = saved
    return local(loader)


def _obstacle(loader: Any) -> str:
    """Why torch's own workers have to load this loader, or "" if nothing stands in the way."""
    dataset = loader.dataset
    if isinstance(dataset, ServiceDataset):
        return "Its ServiceDataset is read from the service already."
    if not loader.num_workers:
        return "It has num_workers=0."
    if isinstance(dataset, _DATAPIPES):
        return "DataPipes are divided by torch's own workers."
    # Only torchdata's StatefulDataLoader has `next_iter_state`.
    is_stateful = hasattr(loader, "next_iter_state") and hasattr(dataset, "load_state_dict")
    if is_stateful and not private.is_iterable(loader):
        return "It has a state_dict, which belongs to one worker's samples."
    return record.needs_torch_because if (record := _offloaded.get(id(loader))) else ""


def _note_if_local(iterator: Any, loader: Any) -> None:
    """Reports a new iterator that is not offloaded, and counts its batches for the summary.

    It sees each of torch's iterators, whoever has made it. With `required=True`, it raises.
    """
    is_offloaded = isinstance(iterator, OffloadedIterator)
    if is_offloaded or not _is_on() or isinstance(loader.dataset, ServiceDataset):
        return
    why = _obstacle(loader) or f"Its {type(iterator).__name__} runs the workers in its own way."
    name = libraries.name_of(loader)
    if _active[-1].options.is_required:
        # This tells the half-made iterator's __del__ that it has no workers to stop.
        vars(iterator)["_shutdown"] = True
        raise stays_local(name, why)
    if not (meter := _local_meters.get(id(loader))):
        meter = _local_meters[id(loader)] = Meter(note=why)
        weakref.finalize(loader, _local_meters.pop, id(loader), None)
        summary.add(name, meter)
        if loader.num_workers:
            log.warning("The loader of %s stays on this host. %s", name, why)
    iterator._next_data = functools.partial(_counted_next, weakref.ref(iterator), meter)


def _counted_next(own: weakref.ref[Any], meter: Meter) -> Any:
    """Fetches a local iterator's next batch, and adds it and the wait to the meter."""
    start, iterator = time.monotonic(), own()
    try:
        batch = type(iterator)._next_data(iterator)  # type: ignore[union-attr]
    finally:
        meter.blocked_s += time.monotonic() - start
    meter.elements += 1
    return batch


def _stateful_iterator(loader: Any, offloaded: OffloadedLoader) -> Any:
    from dsrun.frameworks.pytorch.trainer.offload import stateful

    return stateful.iterator(loader, offloaded)
