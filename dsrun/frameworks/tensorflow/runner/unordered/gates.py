"""Answers the gates and joins of one task's graph, by asking the coordinator.

A *task* is one worker's share of an epoch, and the *coordinator* is the server that divides the
epoch. Every worker runs the start of the pipeline (the *head*) in full. A *gate* after the head is
a filter that lets through only the positions that this task owns, which it gets as *masks* of
flags. The task has some positions from the start (its *deal*), and claims further ranges (*splits*)
as it goes. Under a repeat, a gate makes several *passes* over its input.

A *join* makes whole batches of the workers' last few examples, which meet in a *pool* in the
coordinator. Gates and joins are known by their numbers. *Ranks* are the trainers that read the
stream. A *label* says which examples an element holds, and a *token* shows when it has left the
pipeline (see labeller.py).
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from dsrun.errors import DsrunError
from dsrun.frameworks.tensorflow.runner.unordered import masks
from dsrun.frameworks.tensorflow.runner.unordered.element_cache import (
    ElementCache,
    GateDeal,
    TaskCaches,
)
from dsrun.frameworks.tensorflow.runner.unordered.labeller import Labeller
from dsrun.net import ids
from dsrun.net.messages import Reply
from dsrun.net.messages.data import Tracing
from dsrun.net.messages.trainers import Marks
from dsrun.net.messages.workers import (
    PIECE_BYTES,
    Begun,
    ClaimSplit,
    EnterGate,
    FailTask,
    GateSizes,
    GiveToJoin,
    LeaveJoin,
    NoteLoss,
    TakeFromJoin,
    TaskCall,
)
from dsrun.worker.runner import WorkerLink

_FARTHEST = 1 << 40  # Past the end of any stream, and yet a batch's size times this fits int64.


class GateError(Exception):
    """A task's pipeline ended early, because one of its calls to the coordinator failed."""


class TaskGates:
    """The state of one task's gates and joins.

    A task that starts late, or goes on after a fault, need not run its pipeline from the beginning.
    For that, its graph is given `starts`, the first position that is needed at each gate whose head
    can seek, and `first_passes`, the first pass that is needed of each repeat.
    """

    def __init__(
        self,
        name: str,
        worker: WorkerLink,
        tracing: Tracing,
        begun: Begun,
        caches: Sequence[ElementCache] = (),
    ) -> None:
        """`tracing` describes the graph, and `begun` says what the epoch has delivered so far."""
        self.name, self.width = name, tracing.width
        # For each gate: the pass, and the position in it up to which this task has been given work.
        self.marks: Marks = {}
        self._worker = worker
        self._failure: str | None = None
        # The width is the number of digits in an example's id, and 0 if the graph has no labels.
        self.labeller = Labeller(tracing, begun, self._note_loss) if tracing.width else None
        self.starts = {gate: self._first_position(gate, begun) for gate in tracing.sought}
        self.first_passes: list[int] = []
        self._next_passes: collections.Counter[int] = collections.Counter()  # By gate.
        self._next_join_passes: collections.Counter[int] = collections.Counter()
        # A repeat starts at the earliest pass that any of its gates or joins still has work in.
        for gates, joins in tracing.repeats:
            pools = [begun.pools[join] for join in joins if join in begun.pools]
            first = min([*(self._first_pass(gate, begun) for gate in gates), *pools])
            self.first_passes.append(first)
            self._next_passes.update(dict.fromkeys(gates, first))
            self._next_join_passes.update(dict.fromkeys(joins, first))
        self._masks: dict[int, Iterator[list[np.ndarray]]] = {}
        # For each gate with a pass under way: that pass, and the end of the last mask given out.
        self._reached: Marks = {}
        self._aside: dict[int, list[bytes]] = {}  # Examples, by join.
        self.is_closed = False
        self.caches = TaskCaches(
            list(zip(tracing.caches, caches)), self.labeller, self._next_passes.copy(), self._enter
        )

    def _first_position(self, gate: int, begun: Begun) -> int:
        """The first position at a gate that this task may need, to which the head can seek.

        It takes the first number that the coordinator may give to the task, turns that into a
        position, and moves on past those that have been delivered.
        """
        first = int(self._uncounted(gate, 0).nth_free(np.array(begun.firsts.get(gate, (0, 0))[1])))
        return min(self._delivered(gate, 0).first_free(first), _FARTHEST)

    def _first_pass(self, gate: int, begun: Begun) -> int:
        """The first pass through a gate that has not been delivered in full."""
        first = begun.firsts.get(gate, (0, 0))[0]
        return self.labeller.done.first_missing(gate, first)[0] if self.labeller else first

    def _uncounted(self, gate: int, number: int) -> ids.Runs:
        """The positions of pass `number` that the coordinator does not count.

        The ranks had these before the epoch was opened, as from a loaded state. The coordinator's
        number n stands for the nth of the other positions.
        """
        if not self.labeller:
            return ids.NO_RUNS
        return self.labeller.base.whole_children(ids.pass_id(gate, number, self.width), 1)

    def _delivered(self, gate: int, number: int) -> ids.Runs:
        """The positions of a pass that need not be made, since the ranks have them."""
        return self.labeller.done_in(gate, number) if self.labeller else ids.NO_RUNS

    def check(self) -> None:
        """Raise if the pipeline has ended because a call to the coordinator failed."""
        if self._failure is not None:
            raise GateError(self._failure)

    def ask(self, call: TaskCall[Reply]) -> Reply | None:
        """Call the coordinator. After a failure this returns None, and the epoch fails.

        None ends the task's pipeline. An exception would be swallowed by ignore_errors(), and with
        it a part of the epoch.
        """
        if self._failure is None:
            try:
                return self._worker.call(call)
            except (DsrunError, OSError) as error:
                self._failure = str(error)
                with contextlib.suppress(DsrunError, OSError):
                    self._worker.call(FailTask(str(error), task=self.name))
        return None

    def _note_loss(self, cause: str) -> None:
        self.ask(NoteLoss(cause, task=self.name))

    def next_mask(self, gate: int, sizes: GateSizes, *, is_first: bool) -> list[np.ndarray] | None:
        """Which of a gate's next positions are this task's, with any labels and token for them.

        `is_first` begins the gate's next pass, and None ends a pass.
        """
        if is_first or gate not in self._masks:
            # The last pass still had masks to give, so it has ended because the head ran out.
            if self.labeller and gate in self._reached:
                self.labeller.end_pass(gate, *self._reached.pop(gate))
            self._masks[gate] = self._masks_of_pass(gate, self._next_passes[gate], sizes)
            self._next_passes[gate] += 1
        return next(self._masks[gate], None)

    def _masks_of_pass(
        self, gate: int, number: int, sizes: GateSizes
    ) -> Iterator[list[np.ndarray]]:
        """Enter a gate for pass `number`, and give its masks, claiming splits as needed."""
        labeller, base, cached = self.labeller, self._uncounted(gate, number), None
        if gate in self.caches.behind:
            cached, deals = self.caches.enter(self.caches.behind[gate], number)
            deal, are_positions = deals[gate]
        else:
            deal, are_positions = self._enter(gate, number, sizes)
        if not deal:
            return
        self.marks[gate] = number, deal.dealt
        if cached and are_positions:
            # The cache serves what it has of the splits, so only the rest has to pass the gate.
            deal = msgspec.structs.replace(deal, splits=cached.missing(gate))

        def claim() -> tuple[int, int] | None:
            """Get a further split from the coordinator, or None if the pass is over."""
            keeps = bool(cached and are_positions and cached.has_room)
            if split := self.ask(ClaimSplit(gate, keeps, task=self.name)):
                self.marks[gate] = number, split[1]
            # An earlier pass has shown the cache where the head ends. So a split beyond that ends
            # this pass, without reading the head to its end.
            if cached and split and labeller and not cached.may_exist(gate, split[0]):
                labeller.end_pass(gate, number, cached.cache.ends[gate])
                return None
            return split

        owned, done = masks.owned(deal, sizes.unit, claim), self._delivered(gate, number)
        for start, mask in masks.masks(owned, base, done, self.starts.get(gate, 0)):
            self._reached[gate] = number, start + len(mask)
            if cached:
                cached.note_passed(gate, start + np.flatnonzero(mask))
            yield [mask, *labeller.at_gate(gate, number, start, mask)] if labeller else [mask]
        self._reached.pop(gate, None)

    def _enter(self, gate: int, number: int, sizes: GateSizes) -> GateDeal:
        """Tell the coordinator that a pass through a gate begins, and get this task's share."""
        left_out, is_cached = self._uncounted(gate, number).size, gate in self.caches.behind
        deal = self.ask(EnterGate(gate, number, sizes, left_out, is_cached, task=self.name))
        return GateDeal(deal, are_positions=not left_out)

    def seal(self, index: int) -> bool:
        """Let cache `index` keep this pass's new elements, since the pipeline before it has ended.

        Nothing is kept if a fault or the closing of the task has cut the pass short. The graph
        calls this as a filter that is to let nothing through, so the result is always False.
        """
        if not (self.is_closed or self._failure):
            self.caches.seal(index, {gate: end for gate, (_, end) in self._reached.copy().items()})
        return False

    def put_aside(self, join: int, parts: Sequence[bytes]) -> None:
        """Keep an example that did not fill a batch, for the join's pool.

        `parts` are its serialized tensors, and last its label if the graph has labels.
        """
        self._aside.setdefault(join, []).append(msgspec.msgpack.encode(parts))
        if self.labeller:
            self.labeller.tracker.give_away(parts[-1])

    def exchange(self, join: int, unit: int, is_endless: bool, width: int) -> list[np.ndarray]:
        """Give a join's pool the examples that were put aside, and take some back to batch.

        The task gets a multiple of `unit`, the batch size, except that the last task gets all that
        is left. `is_endless` says that the join lies inside a repeat without end. The result has a
        column for each of an example's `width` parts, and then a token for those examples.
        """
        aside, name = self._aside.pop(join, None), self.name
        given, taken = msgspec.msgpack.encode(aside) if aside else b"", bytearray()
        for start in range(0, len(given), PIECE_BYTES):
            self.ask(GiveToJoin(join, given[start : start + PIECE_BYTES], task=name))
        self.ask(LeaveJoin(join, self._next_join_passes[join], unit, is_endless, task=name))
        self._next_join_passes[join] += 1
        while piece := self.ask(TakeFromJoin(join, task=name)):
            taken += piece
        is_whole = taken and self._failure is None
        examples = map(msgspec.msgpack.decode, msgspec.msgpack.decode(taken) if is_whole else [])
        columns = list(np.array(list(examples), object).reshape(-1, width).T)
        token = self.labeller.tracker.adopt(columns[-1]) if self.labeller else np.array(0)
        return [*columns, token]
