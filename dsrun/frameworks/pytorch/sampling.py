"""Which indices a rank's batches have: from the seed and the epoch, or from the user's sampler."""

from __future__ import annotations

import copy
import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler

from dsrun import randomness
from dsrun.client.loaders import steps
from dsrun.config.placement import Placement

log = logging.getLogger("dsrun")

_STRETCH = 256  # Drawn from a sampler at once. It may be endless.


class _Told(int):
    """Marks a sampler's epoch as known to the loader. A plain int there is the user's new one."""

    def __reduce__(self) -> Any:
        return int, (int(self),)


class Sampling:
    """With a `batch_size` of None, `sampler` gives whole batches."""

    def __init__(
        self,
        dataset: Any,
        shuffle: bool,
        sampler: Any,
        batch_size: int | None,
        drop_last: bool,
        seed: int,
        place: Placement,
    ) -> None:
        if batch_size is None and type(sampler) is BatchSampler:
            sampler, batch_size, drop_last = sampler.sampler, sampler.batch_size, sampler.drop_last
        self._dataset, self._shuffle, self._sampler, self._seed = dataset, shuffle, sampler, seed
        self._batch_size, self._drop_last = batch_size, drop_last
        self._chain = list(_chain(sampler))
        own = [s for s in self._chain if hasattr(s, "num_replicas") and hasattr(s, "rank")]
        self.rank = int(own[0].rank if own else place.rank)
        self.size = int(own[0].num_replicas if own else place.size)
        self._is_stock = getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__
        # Of such a sampler only this rank's part can be seen.
        self._is_divided = bool(own) and not self._is_stock
        self._has_warned = False

    @property
    def name(self) -> str:
        """Tells apart orders in which the same position means other samples."""
        sampler = self._sampler
        if sampler is None:
            return "shuffled" if self._shuffle else "sequential"
        if self._is_stock:
            return f"DistributedSampler(shuffle={bool(sampler.shuffle)}, seed={sampler.seed})"
        unit = "batches" if self._batch_size is None else "samples"
        among = f" for {self.size} ranks" if self._is_divided else ""
        return f"{unit} from {type(sampler).__name__}{among}"

    def __len__(self) -> int:
        total = len(self._dataset if self._sampler is None else self._sampler)
        is_share = self._is_divided or self._is_stock
        per_step = (self._batch_size or 1) * (1 if is_share else self.size)
        return total // per_step if self._drop_last else -(-total // per_step)

    def users_epoch(self) -> int | None:
        """The epoch that the user has set on the sampler since the last call."""
        found = None
        for sampler in self._chain:
            if _keeps_epoch(sampler) and not isinstance(sampler.epoch, _Told):
                found, sampler.epoch = int(sampler.epoch), _Told(sampler.epoch)
        return found

    def set_epoch(self, epoch: int, by_user: bool) -> None:
        """Pass the epoch on. Unless the user asked, only to a sampler whose epoch can be read."""
        for sampler in self._chain:
            if hasattr(sampler, "set_epoch") and (by_user or _keeps_epoch(sampler)):
                sampler.set_epoch(epoch)
        self.users_epoch()

    def steps(self, epoch: int, position: int) -> Iterator[steps.Step]:
        rank, size = (0, 1) if self._is_divided else (self.rank, self.size)
        order = self._order(epoch)
        first = list(itertools.islice(order, size))
        order = itertools.islice(itertools.chain(first, order), position, None)

        def pad(count: int) -> list[Any]:
            if not (self._has_warned or self._is_stock or rank):
                self._has_warned = True
                log.warning(
                    "The epoch's last step has too few samples for %d ranks, so %d of them repeat "
                    "data from its start. drop_last=True leaves that step out.",
                    size,
                    count,
                )
            return list(itertools.islice(itertools.cycle(first), count))

        if self._batch_size is None:
            return steps.of_batches(order, rank, size, pad)
        if self._is_stock:
            order = steps.evened(order, size, self._sampler.drop_last, pad)
        return steps.of_samples(order, rank, size, self._batch_size, self._drop_last, pad)

    def _order(self, epoch: int) -> Iterator[Any]:
        """The same on every rank, unless the sampler divides it."""
        if self._is_stock:
            whole = copy.copy(self._sampler)
            whole.rank, whole.num_replicas = 0, 1
            whole.num_samples = whole.total_size = len(whole.dataset)
            return iter(whole)
        if self._sampler is not None:
            kinds = randomness.generator_types()
            held = [value for sampler in self._chain for value in _attributes(sampler).values()]
            own = [value for value in held if isinstance(value, kinds)]
            return _drawn(
                self._sampler, randomness.SeededDraws(randomness.derive(self._seed, epoch), own)
            )
        if not self._shuffle:
            return iter(range(len(self._dataset)))
        generator = torch.Generator().manual_seed((self._seed + epoch) % 2**64)
        order = torch.randperm(len(self._dataset), generator=generator, device="cpu")
        return itertools.chain.from_iterable(part.tolist() for part in order.split(65536))


def _drawn(sampler: Iterable[Any], draws: randomness.SeededDraws) -> Iterator[Any]:
    with draws.in_use():
        items = iter(sampler)
    while True:
        with draws.in_use():
            # Some batch samplers yield one list again and again.
            drawn = itertools.islice(items, _STRETCH)
            stretch = [item.copy() if type(item) is list else item for item in drawn]
        yield from stretch
        if len(stretch) < _STRETCH:
            return


def _chain(sampler: Any) -> Iterator[Any]:
    """A sampler and those that it wraps."""
    if sampler is not None:
        yield sampler
        for name in "sampler", "batch_sampler":
            if (inner := _attributes(sampler).get(name)) is not sampler:
                yield from _chain(inner)


def _attributes(sampler: Any) -> dict[str, Any]:
    return getattr(sampler, "__dict__", {})


def _keeps_epoch(sampler: Any) -> bool:
    return hasattr(sampler, "set_epoch") and hasattr(_attributes(sampler).get("epoch"), "__index__")
