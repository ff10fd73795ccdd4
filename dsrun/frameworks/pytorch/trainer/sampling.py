"""Decides which indices each batch of dsrun.torch.DataLoader has, and looks into torch's samplers.

All ranks compute the same order for an epoch, from the seed or from the user's sampler, and each
takes its share. A *step* is one rank's batch of indices. A *position* counts what all ranks
together have taken of the order, so that any number of ranks can resume from it. A sampler that
*divides* by rank gives each rank its share by itself, and is not divided again. `size` is the
number of ranks.
"""

from __future__ import annotations

import copy
import itertools
import logging
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DistributedSampler

from dsrun import randomness
from dsrun.client import states
from dsrun.client.loaders import steps
from dsrun.client.loaders.other_ranks import OtherRanks
from dsrun.client.loaders.steps import Step
from dsrun.config.placement import Placement
from dsrun.frameworks.python import checksums
from dsrun.frameworks.pytorch import private

log = logging.getLogger("dsrun")

_RANDOM = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler
_NEVER_DIVIDED = type(None), data.RandomSampler, data.SequentialSampler
# A saved position may lie so far past the dataset's end. DistributedSampler pads by less than one
# sample for each rank, and the number of ranks that saved the state is not known.
_MOST_PADDING = 100_000
# Ranks compare so many items at the start of their samplers' orders.
_COMPARED_ITEMS = 64
_RANK_NAME = re.compile(r"rank|(process|shard|replica|node)_?(id|index)", re.IGNORECASE)

# The `__iter__` methods that settle their order at their first step.
_FIXED_ORDERS = {
    kind.__iter__
    for kind in (
        data.BatchSampler,
        data.DistributedSampler,
        data.RandomSampler,
        data.SequentialSampler,
        data.WeightedRandomSampler,
        range,
    )
}


class _SeenEpoch(int):
    """An int that marks a sampler's `epoch` attribute as already known to the loader.

    When the user calls the sampler's set_epoch(), a plain int replaces it, even for the same epoch.
    That is how the loader notices the call.
    """

    def __reduce__(self) -> Any:
        return int, (int(self),)


class Sampling:
    """The order of one loader's samples in each epoch, and this rank's share of it.

    With a `batch_size` of None, `sampler` gives whole batches. torch's DistributedSampler is
    replaced by its whole order, which is then dealt out to the ranks as that sampler would have
    done. A sampler that has `rank` and `num_replicas` overrides `place`, which has this process's
    rank and the number of ranks.
    """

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
        self._samplers = list(unwrapped(sampler))
        ranked = [s for s in self._samplers if hasattr(s, "num_replicas") and hasattr(s, "rank")]
        self.rank = int(ranked[0].rank if ranked else place.rank)
        self.size = int(ranked[0].num_replicas if ranked else place.size)
        self._is_distributed = (
            getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__
        )
        # Whether the sampler gives only this rank's share, so that the whole order is unknown.
        self.is_divided = bool(ranked) and not self._is_distributed
        # Whether it is still open if the sampler divides by rank. `compare_order` settles that.
        self._may_divide = type(sampler) not in _NEVER_DIVIDED and not ranked and self.size > 1
        self._checksum: int | None = None
        self._padding = steps.Padding(is_expected=self._is_distributed)
        self.is_shuffled = shuffle or type(sampler) in _RANDOM
        self.is_fixed = _are_fixed(self._samplers)

    def offer_order(self, others: OtherRanks) -> None:
        """Publishes a checksum of the sampler's order, for the other ranks to compare."""
        if self._may_divide and (checksum := self._checksum or self._checksum_of_start()):
            self._checksum = checksum
            others.have_same(checksum)

    def compare_order(self, others: OtherRanks) -> None:
        """Finds out once whether the sampler divides by rank: its order then differs on each.

        It waits for another rank's checksum only if the sampler seems to divide, or is shorter than
        the dataset. Without any answer, it goes by the guess of `_seems_to_divide`.
        """
        self.offer_order(others)
        may_divide, self._may_divide = self._may_divide, False
        if not (may_divide and self._checksum):
            return
        is_likely = self._seems_to_divide()
        is_same = others.have_same(self._checksum, wait=is_likely or self._is_short())
        self.is_divided = is_likely if is_same is None else not is_same

    @property
    def name(self) -> str:
        """Tells apart orders in which the same position means other samples."""
        sampler = self._sampler
        if sampler is None:
            return "shuffled" if self._shuffle else "sequential"
        if self._is_distributed:
            return f"DistributedSampler(shuffle={bool(sampler.shuffle)}, seed={sampler.seed})"
        unit = "batches" if self._batch_size is None else "samples"
        among = f" for {self.size} ranks" if self.is_divided else ""
        return f"{unit} from {type(sampler).__name__}{among}"

    @property
    def furthest(self) -> int:
        """The highest position that a saved state may have."""
        if self._is_distributed:
            return len(self._sampler.dataset) + _MOST_PADDING
        return len(self._dataset) if self._sampler is None else sys.maxsize

    def __len__(self) -> int:
        """The number of batches that each rank has in an epoch."""
        total = len(self._dataset if self._sampler is None else self._sampler)
        is_share = self.is_divided or self._is_distributed
        per_step = (self._batch_size or 1) * (1 if is_share else self.size)
        return steps.count(total, per_step, self._drop_last)

    def take_users_epoch(self) -> int | None:
        """The epoch that the user has set on the sampler since the last call, if any."""
        found = None
        for sampler in self._samplers:
            if _keeps_epoch(sampler) and not isinstance(sampler.epoch, _SeenEpoch):
                found, sampler.epoch = int(sampler.epoch), _SeenEpoch(sampler.epoch)
        return found

    def set_epoch(self, epoch: int, by_user: bool) -> None:
        """Passes the epoch on to the samplers.

        Unless it was set `by_user`, only those get it that keep it in an `epoch` attribute.
        """
        for sampler in self._samplers:
            if hasattr(sampler, "set_epoch") and (by_user or _keeps_epoch(sampler)):
                sampler.set_epoch(epoch)
        self.take_users_epoch()

    def steps(self, epoch: int, position: int) -> Iterator[Step]:
        """This rank's batches of indices in an epoch, from `position` on."""
        if self._sampler is None or self._is_distributed:
            return self._deal(self._whole_order(epoch), position)
        draws = self._draws(self._samplers, epoch)
        with draws.in_use():
            dealt = self._deal(_copied(self._sampler), position)
        return _with_draws(dealt, draws)

    def _deal(self, order: Iterator[Any], position: int) -> Iterator[Step]:
        """Skips `position` items of the order, and yields this rank's share of the rest."""
        rank, size = (0, 1) if self.is_divided else (self.rank, self.size)
        # The order's first items are kept, since they are repeated to fill up a last step that is
        # short.
        first = list(itertools.islice(order, size))
        order = itertools.chain(first, order)
        if (
            # This skips the items. A DistributedSampler's position may lie in its padding, past the
            # end.
            sum(1 for _ in itertools.islice(order, position)) < position
            and not self._is_distributed
        ):
            raise states.past_the_end(position)
        pad = self._padding.of(first, rank, size)
        if self._batch_size is None:
            return steps.of_batches(order, rank, size, pad)
        if self._is_distributed:
            order = steps.evened(order, size, self._sampler.drop_last, pad)
        return steps.of_samples(order, rank, size, self._batch_size, self._drop_last, pad)

    def _whole_order(self, epoch: int) -> Iterator[Any]:
        """All ranks' indices in an epoch, where there is no sampler or a DistributedSampler."""
        if self._is_distributed:
            # A copy that believes itself the only rank gives the whole order, without padding.
            whole = copy.copy(self._sampler)
            whole.rank, whole.num_replicas = 0, 1
            whole.num_samples = whole.total_size = len(whole.dataset)
            return iter(whole)
        if not self._shuffle:
            return iter(range(len(self._dataset)))
        generator = torch.Generator().manual_seed((self._seed + epoch) % 2**64)
        order = torch.randperm(len(self._dataset), generator=generator, device="cpu")
        # The order becomes Python integers a part at a time, since a list of all would take much
        # memory.
        return itertools.chain.from_iterable(part.tolist() for part in order.split(65536))

    def _draws(self, samplers: list[Any], epoch: int) -> randomness.SeededDraws:
        """The random state for the samplers in an epoch, which is the same on every rank."""
        seed = randomness.derive(self._seed, epoch)
        return randomness.SeededDraws(seed, generators_of(samplers))

    def _checksum_of_start(self) -> int | None:
        """A checksum of the order's start, which is never 0. None if the sampler can't be copied.

        A copy is read, to leave the sampler alone.
        """
        try:
            twin, shared = self._sampler, {id(self._dataset): self._dataset}
            twin = twin if type(twin) in (list, tuple) else copy.deepcopy(twin, shared)
            copies = list(unwrapped(twin))
            with self._draws(copies, 0).in_use():
                for sampler in copies:
                    if hasattr(sampler, "set_epoch"):
                        sampler.set_epoch(0)
                return checksums.add(0, list(itertools.islice(_copied(twin), _COMPARED_ITEMS))) or 1
        except Exception as error:
            self._may_divide = False
            log.warning(
                "The sampler can't be copied (%r), so it is taken to give every rank the same "
                "order. If it divides by rank itself, make the loader with rank=0, size=1.",
                error,
            )
            return None

    def _seems_to_divide(self) -> bool:
        """Guesses whether the sampler divides by rank, from whether it holds the rank and the size.

        The guess counts only where no other rank answers.
        """
        if isinstance(self._sampler, range):
            return (self._sampler.start, self._sampler.step) == (self.rank, self.size)
        held = {k: v for s in self._samplers for k, v in attributes(s).items()}
        numbers = {name: value for name, value in held.items() if type(value) is int}
        ranks = [value for name, value in numbers.items() if _RANK_NAME.search(name)]
        return self.rank in ranks and self.size in numbers.values()

    def _is_short(self) -> bool:
        """Whether the sampler may be shorter than the dataset, as one rank's share would be.

        A sampler that covers the dataset is unlikely to be a share, so it is not worth a wait for
        other ranks. One that gives whole batches, or has no length, can't be compared and counts as
        short.
        """
        try:
            return self._batch_size is None or len(self._sampler) < len(self._dataset)
        except (TypeError, NotImplementedError):
            return True


def _copied(sampler: Any) -> Iterator[Any]:
    """Iterates a sampler, and copies its lists, since some yield one list again and again."""
    return (item.copy() if type(item) is list else item for item in iter(sampler))


def _with_draws(dealt: Iterator[Step], draws: randomness.SeededDraws) -> Iterator[Step]:
    """Yields the steps, each computed under the samplers' own random state.

    It takes one at a time, so that a sampler whose weights change is read no sooner than need be.
    """
    while True:
        with draws.in_use():
            step = next(dealt, None)
        if step is None:
            return
        yield step


def _keeps_epoch(sampler: Any) -> bool:
    """Whether a sampler has `set_epoch`, and an `epoch` attribute that can be read back."""
    epoch = attributes(sampler).get("epoch")
    return hasattr(sampler, "set_epoch") and hasattr(epoch, "__index__")


def unwrapped(sampler: Any) -> Iterator[Any]:
    """A sampler and those that it wraps."""
    if sampler is not None:
        yield sampler
        for name in "sampler", "batch_sampler":
            if (inner := attributes(sampler).get(name)) is not sampler:
                yield from unwrapped(inner)


def _are_fixed(samplers: Iterable[Any]) -> bool:
    """Whether nothing that the program does during a pass can change that pass's order."""
    return all(getattr(type(sampler), "__iter__", None) in _FIXED_ORDERS for sampler in samplers)


def attributes(sampler: Any) -> dict[str, Any]:
    return getattr(sampler, "__dict__", {})


def generators_of(samplers: Iterable[Any], *more: Any) -> list[Any]:
    """The random generators among the samplers' attributes, and among `more`."""
    held = [value for sampler in samplers for value in attributes(sampler).values()]
    return [value for value in (*held, *more) if isinstance(value, randomness.generator_types())]


def samplers_of(loader: Any) -> list[Any]:
    """The sampler that one of torch's loaders reads, and those that it wraps."""
    return list(unwrapped(loader.batch_sampler if private.is_batched(loader) else loader.sampler))


def has_fixed_order(loader: Any) -> bool:
    """Whether a torch loader's sampler may be read early without changing any batch.

    That holds for torch's usual samplers, which settle their order at their first step, unless they
    hold a random generator, which the program may share.
    """
    samplers = samplers_of(loader)
    return _are_fixed(samplers) and not generators_of(samplers)
