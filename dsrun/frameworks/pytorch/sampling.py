"""Which indices a rank's batches have: from the seed and the epoch, or from the user's sampler."""

from __future__ import annotations

import copy
import itertools
import logging
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DistributedSampler

from dsrun import randomness
from dsrun.client.loaders import state, steps
from dsrun.client.loaders.other_ranks import OtherRanks
from dsrun.client.loaders.steps import Step
from dsrun.config.placement import Placement
from dsrun.frameworks.python import checksums
from dsrun.frameworks.pytorch import samplers

log = logging.getLogger("dsrun")

_RANDOM = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler
_WHOLE = type(None), data.RandomSampler, data.SequentialSampler
_MOST_PADDING = 100_000  # DistributedSampler adds less than one sample for each rank.
_COMPARED = 64
_RANK_NAME = re.compile(r"rank|(process|shard|replica|node)_?(id|index)", re.IGNORECASE)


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
        self._batch_size, self._drop_last, self.place = batch_size, drop_last, place
        self._chain = list(samplers.chain(sampler))
        own = [s for s in self._chain if hasattr(s, "num_replicas") and hasattr(s, "rank")]
        self.rank = int(own[0].rank if own else place.rank)
        self.size = int(own[0].num_replicas if own else place.size)
        self._is_stock = getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__
        # Of such a sampler only this rank's part can be seen.
        self.is_divided = bool(own) and not self._is_stock
        self._may_divide = type(sampler) not in _WHOLE and not own and self.size > 1
        self._checksum: int | None = None
        self._padding = steps.Padding(is_expected=self._is_stock)
        self.is_shuffled = shuffle or type(sampler) in _RANDOM
        self.is_fixed = samplers.are_fixed(self._chain)

    def offer_order(self, others: OtherRanks) -> None:
        """Let the other ranks compare their sampler with this one."""
        if self._may_divide and (checksum := self._checksum or self._probe()):
            self._checksum = checksum
            others.have_same(checksum)

    def compare_order(self, others: OtherRanks) -> None:
        """Finds out once whether the sampler divides by rank: its order then differs on each."""
        self.offer_order(others)
        may_divide, self._may_divide = self._may_divide, False
        if not (may_divide and self._checksum):
            return
        is_likely = self._mentions_the_rank()
        is_same = others.have_same(self._checksum, wait=is_likely or self._is_short())
        self.is_divided = is_likely if is_same is None else not is_same

    @property
    def name(self) -> str:
        """Tells apart orders in which the same position means other samples."""
        sampler = self._sampler
        if sampler is None:
            return "shuffled" if self._shuffle else "sequential"
        if self._is_stock:
            return f"DistributedSampler(shuffle={bool(sampler.shuffle)}, seed={sampler.seed})"
        unit = "batches" if self._batch_size is None else "samples"
        among = f" for {self.size} ranks" if self.is_divided else ""
        return f"{unit} from {type(sampler).__name__}{among}"

    @property
    def furthest(self) -> int:
        if self._is_stock:
            return len(self._sampler.dataset) + _MOST_PADDING
        return len(self._dataset) if self._sampler is None else sys.maxsize

    def __len__(self) -> int:
        total = len(self._dataset if self._sampler is None else self._sampler)
        is_share = self.is_divided or self._is_stock
        per_step = (self._batch_size or 1) * (1 if is_share else self.size)
        return steps.count(total, per_step, self._drop_last)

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

    def steps(self, epoch: int, position: int) -> Iterator[Step]:
        if self._sampler is None or self._is_stock:
            return self._steps(self._whole_order(epoch), position)
        draws = self._draws(self._chain, epoch)
        with draws.in_use():
            dealt = self._steps(_copied(self._sampler), position)
        return _drawn(dealt, draws)

    def _steps(self, order: Iterator[Any], position: int) -> Iterator[Step]:
        rank, size = (0, 1) if self.is_divided else (self.rank, self.size)
        first = list(itertools.islice(order, size))
        order = itertools.chain(first, order)
        if sum(1 for _ in itertools.islice(order, position)) < position and not self._is_stock:
            raise state.past_the_end(position)
        pad = self._padding.of(first, rank, size)
        if self._batch_size is None:
            return steps.of_batches(order, rank, size, pad)
        if self._is_stock:
            order = steps.evened(order, size, self._sampler.drop_last, pad)
        return steps.of_samples(order, rank, size, self._batch_size, self._drop_last, pad)

    def _whole_order(self, epoch: int) -> Iterator[Any]:
        if self._is_stock:
            whole = copy.copy(self._sampler)
            whole.rank, whole.num_replicas = 0, 1
            whole.num_samples = whole.total_size = len(whole.dataset)
            return iter(whole)
        if not self._shuffle:
            return iter(range(len(self._dataset)))
        generator = torch.Generator().manual_seed((self._seed + epoch) % 2**64)
        order = torch.randperm(len(self._dataset), generator=generator, device="cpu")
        return itertools.chain.from_iterable(part.tolist() for part in order.split(65536))

    def _draws(self, chain: list[Any], epoch: int) -> randomness.SeededDraws:
        seed = randomness.derive(self._seed, epoch)
        return randomness.SeededDraws(seed, samplers.generators_of(chain))

    def _probe(self) -> int | None:
        """A checksum of the order's start. A copy is read, to leave the sampler alone."""
        try:
            twin, shared = self._sampler, {id(self._dataset): self._dataset}
            twin = twin if type(twin) in (list, tuple) else copy.deepcopy(twin, shared)
            chain = list(samplers.chain(twin))
            with self._draws(chain, 0).in_use():
                for sampler in chain:
                    getattr(sampler, "set_epoch", int)(0)
                return checksums.add(0, list(itertools.islice(_copied(twin), _COMPARED))) or 1
        except Exception as error:
            self._may_divide = False
            log.warning(
                "The sampler can't be copied (%r), so it is taken to give every rank the same "
                "order. If it divides by rank itself, make the loader with rank=0, size=1.",
                error,
            )
            return None

    def _mentions_the_rank(self) -> bool:
        """Decides where no other rank answers."""
        if isinstance(self._sampler, range):
            return (self._sampler.start, self._sampler.step) == (self.rank, self.size)
        held = {k: v for s in self._chain for k, v in samplers.attributes(s).items()}
        numbers = {name: value for name, value in held.items() if type(value) is int}
        ranks = [value for name, value in numbers.items() if _RANK_NAME.search(name)]
        return self.rank in ranks and self.size in numbers.values()

    def _is_short(self) -> bool:
        """One that covers the dataset is hardly a rank's share, and not worth waiting for."""
        try:
            return self._batch_size is None or len(self._sampler) < len(self._dataset)
        except (TypeError, NotImplementedError):
            return True


def _copied(sampler: Any) -> Iterator[Any]:
    """Some batch samplers yield one list again and again."""
    return (item.copy() if type(item) is list else item for item in iter(sampler))


def _drawn(dealt: Iterator[Step], draws: randomness.SeededDraws) -> Iterator[Step]:
    """A step at a time, so that a sampler whose weights change is read no sooner than need be."""
    while True:
        with draws.in_use():
            step = next(dealt, None)
        if step is None:
            return
        yield step


def _keeps_epoch(sampler: Any) -> bool:
    epoch = samplers.attributes(sampler).get("epoch")
    return hasattr(sampler, "set_epoch") and hasattr(epoch, "__index__")
