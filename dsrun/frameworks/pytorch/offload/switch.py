"""dsrun.torch.offload: decides for each of torch's loaders whether the service loads it."""

from __future__ import annotations

import functools
import logging
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch.utils.data

from dsrun.config import discovery
from dsrun.config.service_config import CONFIG_VARIABLE, TfDataServiceConfig
from dsrun.frameworks.imports import when_imported
from dsrun.frameworks.pytorch import private
from dsrun.frameworks.pytorch.offload.iterators import MapIterator, StreamIterator
from dsrun.frameworks.pytorch.offload.runners import LoaderRunners, is_iterable

log = logging.getLogger("dsrun")

_TORCHDATA = "torchdata.stateful_dataloader.stateful_dataloader"

_active: list[Offload] = []
_runners: dict[int, LoaderRunners] = {}  # By the loader's id, since it may not be hashable.


def offload(compute_config: TfDataServiceConfig | str | os.PathLike[str] | None = None) -> Offload:
    """From now on, each `torch.utils.data.DataLoader` with workers loads on the service.

    It stays torch's loader, with torch's samples in torch's order. As a `with` block, this holds
    for the passes that begin inside it. With no service configured, torch loads as usual.

    Args:
        compute_config: The service: a config, its path, or None for the DSRUN_CONFIG variable.
    """
    if compute_config is None and not discovery.is_configured():
        log.warning("%s names no dsrun service, so torch loads as usual.", CONFIG_VARIABLE)
    config = None if compute_config is None else discovery.resolve_config(compute_config)
    _active.append(Offload(config))
    return _active[-1]


def offload_by_default() -> None:
    """For --offload. The program's own calls of `offload` come first."""
    _active.insert(0, Offload(None))


class Offload:
    """In force from its making until the end of its `with` block, if it has one."""

    def __init__(self, config: TfDataServiceConfig | None) -> None:
        self._config = config
        _install()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if self in _active:
            _active.remove(self)

    @property
    def has_service(self) -> bool:
        return self._config is not None or discovery.is_configured()

    def runners_of(self, loader: Any) -> LoaderRunners:
        known, chosen = _runners.get(id(loader)), self._config or os.environ.get(CONFIG_VARIABLE)
        if known is None:
            weakref.finalize(loader, _runners.pop, id(loader), None)
        if known is None or known.chosen != chosen:
            _runners[id(loader)] = LoaderRunners(discovery.resolve_config(self._config), chosen)
        return _runners[id(loader)]


def _is_on() -> bool:
    return bool(_active) and _active[-1].has_service


@functools.cache
def _install() -> None:
    # It warns of more workers than this host has cores.
    check = torch.utils.data.DataLoader.check_worker_number_rationality
    torch.utils.data.DataLoader.check_worker_number_rationality = lambda it: _is_on() or check(it)
    private.wrap_get_iterator(torch.utils.data.DataLoader, functools.partial(_choose, _iterator))
    when_imported(_TORCHDATA, _install_in_torchdata)


def _install_in_torchdata() -> None:
    kind = sys.modules[_TORCHDATA].StatefulDataLoader
    private.wrap_get_iterator(kind, functools.partial(_choose, _stateful_iterator))


def _choose(offloaded: Callable[..., Any], loader: Any, local: Callable[[Any], Any]) -> Any:
    is_wanted = loader.num_workers and _is_on()
    iterator = offloaded(loader, _active[-1].runners_of(loader)) if is_wanted else None
    return local(loader) if iterator is None else iterator


def _iterator(loader: Any, runners: LoaderRunners) -> Any:
    kind = StreamIterator if is_iterable(loader) else MapIterator
    return (stream := runners.try_open(loader)) and kind(loader, runners, stream)


def _stateful_iterator(loader: Any, runners: LoaderRunners) -> Any:
    from dsrun.frameworks.pytorch.offload import stateful

    return stateful.iterator(loader, runners)
