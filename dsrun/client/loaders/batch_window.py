"""Gets a DataLoader's batches made, for datasets of which any runner can make any batch.

A runner is a process that loads samples, on one of the service's workers or in a fork of the
trainer (the local side). A split is one request to one runner. A batch travels in one of three
ways:

- as one split;
- cut into pieces, which are splits that several runners make at once;
- in a bundle, which is one split that holds several small batches.

The `BatchPlanner` chooses among these from the times and sizes of earlier batches. Its plan also
limits how many batches are under way. A probe is a request that is repeated in a fork, to check
that a worker's host gives the same answer.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dsrun.client.loaders import pieces
from dsrun.client.loaders.batch_requests import BatchRequest, PassOptions, name
from dsrun.client.loaders.pace import Allowed, Plan
from dsrun.client.loaders.pieces import Places, UnlikePiecesError
from dsrun.client.loaders.probes import Probe
from dsrun.client.loaders.runner_pool import RunnerPool
from dsrun.client.loaders.splits import Side, Split
from dsrun.client.loaders.window import Window
from dsrun.net import failures
from dsrun.net.bundles import Bundle, BundleRequest
from dsrun.net.messages.data import Failure

# After a wait this long, a bundle's batches are asked for one by one. One of its later samples may
# be waiting for the trainer, which in turn waits for the bundle's first batch.
_BUNDLE_PATIENCE_S = 2.0
_PIECES_EACH = 4  # About the most pieces that one call of `send` asks of each runner.


@dataclasses.dataclass(eq=False)
class Slot:
    """One batch, from when it is queued until it is taken.

    `wrap` turns the batch's request, or a piece's, into the form that this loader's runners expect.
    """

    request: BatchRequest
    wrap: Callable[[BatchRequest], Any] = lambda request: request
    splits: list[Split] = dataclasses.field(default_factory=list)  # Once it has been asked for.
    places: Places | None = None  # The memory that its pieces arrive in, if it is cut into pieces.
    bundle: list[Slot] | None = None  # All batches of its bundle, if it is in one.
    was_remote: bool = False  # Workers, and not forks, have made at least half of its splits.

    @property
    def awaited(self) -> Split:
        """The first of its splits that is not finished, or else the last."""
        return next((split for split in self.splits if not split.is_done), self.splits[-1])


class Made(NamedTuple):
    """A batch, or the error in its place, and the split to name as its origin."""

    slot: Slot
    split: Split
    value: Any = None
    error: Exception | None = None

    def result(self) -> Any:
        if self.error:
            raise self.error
        return self.value


class BatchWindow:
    """Asks for the batches that were added, as far ahead as the plan allows.

    It is not thread-safe.
    """

    def __init__(self, pool: RunnerPool, options: PassOptions, checks_splits: bool) -> None:
        """Starts the first pass. `checks_splits` says how a host is checked in mid-pass.

        If it is true, a split that the host has delivered is compared with a fork's. If it is
        false, the host makes that split once more for the comparison.
        """
        self.pool, self._options, self._checks_splits = pool, options, checks_splits
        self._planner = pool.provider.service.planner
        self._window = Window(pool)
        self._queued: collections.deque[Slot] = collections.deque()
        self._asked: dict[Slot, None] = {}  # An ordered set of the batches that are under way.
        self._samples = 1  # How many samples the latest batch has.
        self._plan = Plan(1)
        self.begin_pass()

    def begin_pass(self) -> None:
        self._planner.begin_pass()
        self._replan()

    @property
    def read_ahead(self) -> int:
        """How many batches the caller should have added and not yet taken.

        If the program may change the sampler's order during the pass, reading further ahead would
        miss such a change. The usual prefetch then applies, whatever the plan says.
        """
        usual = self._options.depth * self.pool.workers
        return self._plan.limit if self._options.has_fixed_order else usual

    def add(self, slot: Slot) -> None:
        """Queues a batch, which `send` will ask for."""
        indices = slot.request.indices
        if self._options.can_divide:
            slot.request = slot.request._replace(block=pieces.block_size(len(indices)))
        self._samples = max(1, len(indices))
        self._queued.append(slot)

    def send(self) -> None:
        """Asks for as many of the queued batches as the plan has room for."""
        # The plan is renewed whenever there is room for another split.
        if self._queued and self._plan.limit - len(self._asked) >= self._plan.bundled:
            self._replan()
        limit, count, bundled = self._plan
        # `count` is the number of pieces in a batch. Asking for many pieces takes a while, and the
        # trainer would wait that long for the first batch, so one call asks for only a few batches.
        if count > 1:
            limit = min(limit, len(self._asked) + max(2, _PIECES_EACH * self.pool.runners // count))
        while self._queued and (limit - len(self._asked) >= bundled or not self._asked):
            slots = [self._queued.popleft() for _ in range(min(bundled, len(self._queued)))]
            self._asked.update(dict.fromkeys(slots))
            if len(slots) > 1:
                self._ask_together(slots)
            else:
                self._ask(slots[0], count)

    def make_now(self, request: BatchRequest) -> Made:
        """Asks for one batch out of its turn, and waits for it."""
        self._ask(slot := Slot(request), 1)
        return self.take([slot])

    def take(self, slots: Sequence[Slot]) -> Made:
        """Waits until any of these batches is made, and takes it.

        After the loader's timeout it raises LateError, and all batches stay under way.
        """
        while not (made := self.finished(self.wait(slots))):
            pass
        return made

    def wait(self, slots: Sequence[Slot]) -> Slot:
        """Waits until one more split of these batches is made, and returns that split's batch.

        It tells the planner if the first batch's pieces are late. If that batch's bundle is held
        up, forks make its batches one by one, and this loader uses no more bundles.
        """
        first = slots[0]
        if first.places and not first.awaited.is_done:
            self._planner.note_late()
        if first.bundle and self._is_held_up(first.awaited):
            self._planner.can_bundle = False
            self._ask_again(first.bundle, Side.LOCAL)
        awaited = {slot.awaited: slot for slot in slots if slot.splits}
        return awaited[self.pool.insist(list(awaited), self._options.timeout_s)]

    def finished(self, slot: Slot) -> Made | None:
        """Takes the batch, or returns None if a part is still to come or is asked for again."""
        if not slot.awaited.is_done:
            return None
        # A fork of the trainer has a negative worker number.
        slot.was_remote = 2 * sum(split.worker >= 0 for split in slot.splits) >= len(slot.splits)
        made = (self._from_bundle if slot.bundle else self._from_splits)(slot)
        if made:
            self._asked.pop(slot, None)
            slot.splits, slot.places, slot.bundle = [], None, None
            self._planner.note_taken(self._plan.limit)
        return made

    def cancel(self) -> None:
        """Drops all batches. Takes no lock, since the garbage collector may call it anywhere."""
        asked, self._asked, self._queued = self._asked, {}, collections.deque()
        self._window.cancel()
        for slot in list(asked):
            slot.splits, slot.places, slot.bundle = [], None, None

    def _is_held_up(self, bundle: Split) -> bool:
        """Waits for a bundle, and says whether it takes so long that it should be taken apart.

        A bundle whose runner was lost (`is_suspect`) gets the service's timeout as well, so that
        the next tries can show whether one of its samples kills runners.
        """
        if self._window.wait(bundle, _BUNDLE_PATIENCE_S):
            return False
        timeout_s = self.pool.provider.service.timeout_s
        return not (bundle.is_suspect and self._window.wait(bundle, timeout_s))

    def _replan(self) -> None:
        """Gets a new plan, for what this pass allows and the runners that there are."""
        options, provider = self._options, self.pool.provider
        # A batch can only be cut between its blocks of samples, each of which has its own seed.
        blocks = math.ceil(self._samples / pieces.block_size(self._samples))
        # A batch in a bundle waits for the others, which defeats `in_order=False` and could exceed
        # a timeout. It is also made early, so it could miss a write to the dataset's shared memory.
        may_wait = options.is_in_order and not (options.timeout_s or provider.may_share_memory)
        allowed = Allowed(
            options.depth,
            options.least,
            most_pieces=blocks if options.can_divide and not options.skip_errors else 1,
            bundles=options.has_fixed_order and may_wait,
            is_pinned=hasattr(options.prepare, "allocate"),
        )
        self._plan = self._planner.plan(self.pool.runners, allowed)

    def _ask(self, slot: Slot, count: int, side: Side | None = None) -> None:
        """Asks for one batch, in up to `count` pieces."""
        request, prepare = slot.request, self._options.prepare
        cuts = pieces.cuts(samples := len(request.indices), count)
        slot.places = slot.bundle = None
        # `cuts` has the start of each piece and the end of the last, so two mean a whole batch.
        if len(cuts) <= 2:
            slot.splits = [
                self._split(slot.wrap(request), request.indices, prepare=prepare, side=side)
            ]
        else:
            new = self.pool.provider.service.buffers.allocate
            if pinned := getattr(prepare, "allocate", None):
                # Its first argument, a buffer's number, is ignored.
                new = functools.partial(pinned, 0)
            slot.places, slot.splits = Places(samples, new), []
            for start, end in zip(cuts, cuts[1:]):
                piece = request._replace(indices=request.indices[start:end], start=start)
                about = {"allocate": slot.places.of(start, end), "batches": (end - start) / samples}
                slot.splits.append(self._split(slot.wrap(piece), piece.indices, **about))
        self._window.submit(*slot.splits)

    def _ask_together(self, slots: list[Slot]) -> None:
        """Asks for several batches as one bundle."""
        lists = [slot.request.indices for slot in slots]
        starts = list(itertools.accumulate([0, *map(len, lists[:-1])]))
        request = BundleRequest([slot.wrap(slot.request) for slot in slots], starts)
        split = self._split(request, list(itertools.chain(*lists)), batches=len(slots))
        for slot in slots:
            slot.splits, slot.bundle = [split], slots
        self._window.submit(split)

    def _split(self, request: Any, indices: Any, **about: Any) -> Split:
        """Makes a split that can name its samples in errors, and be repeated as a probe."""
        # Of a bundle, a check compares only the first batch.
        view = {"view": Bundle.first} if type(request) is BundleRequest else {}
        probe = functools.partial(Probe, request, **view, is_of_split=self._checks_splits)
        return self.pool.new_split(request, functools.partial(name, indices), probe=probe, **about)

    def _ask_again(self, slots: Sequence[Slot], side: Side | None = None) -> None:
        """Asks for each of these batches again, as one split each.

        Batches that a runner may already have loaded are sent to the local `side`, since loading
        can change a dataset, and a fork's copy is untouched.
        """
        for slot in [slot for slot in slots if slot.splits]:
            self._window.drop(*slot.splits)
            self._ask(slot, 1, side)

    def _from_splits(self, slot: Slot) -> Made | None:
        """Takes a batch from its split or its pieces. Returns None if it has to be made again.

        That is the case if the pieces can't be joined, or one fails for a reason other than a
        sample, such as its collation. A fork then makes the batch whole, and this loader cuts no
        more batches.
        """
        splits = slot.splits
        failed = next((split for split in splits if split.error), None)
        if failed and (not slot.places or failed.has_failed_sample):
            self._window.drop(*splits)
            return Made(slot, failed, error=failed.error)
        if not slot.places:
            value = self._window.take(splits[0])
        else:
            try:
                if failed:
                    raise UnlikePiecesError
                value = self._prepared(slot.places.joined(list(map(self._window.take, splits))))
            except UnlikePiecesError:
                self._planner.can_divide = False
                self._ask_again([slot], Side.LOCAL)
                return None
        self._planner.note_made(sum(s.took_s for s in splits), sum(s.size_bytes for s in splits))
        return Made(slot, splits[0], value)

    def _from_bundle(self, slot: Slot) -> Made | None:
        """Takes a batch from its bundle. Returns None if it has to be asked for again.

        A bundle may have failed, or hold only its first few batches. The split is taken only with
        its last batch, so that the scheduler can still have the rest made again if the host turns
        out to be wrong.
        """
        assert slot.bundle
        split, number = slot.splits[0], slot.bundle.index(slot)
        bundle: Bundle = split.value
        if split.error or number >= len(bundle.entries):
            self._ask_again(slot.bundle[number:])
            return None
        if not number:
            count = len(bundle.entries)
            self._planner.note_made(split.took_s / count, split.size_bytes / count)
        if slot is slot.bundle[-1]:
            self._window.take(split)
        if type(value := bundle.load(number)) is Failure:
            what = name(slot.request.indices, value.position)
            return Made(slot, split, error=failures.rebuild(value, what, split.where))
        return Made(slot, split, self._prepared(value))

    def _prepared(self, batch: Any) -> Any:
        return self._options.prepare(batch) if self._options.prepare else batch
