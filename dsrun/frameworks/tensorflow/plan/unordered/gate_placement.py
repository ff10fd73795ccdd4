"""Puts gates into a pipeline, so that the workers together give each of its examples once.

A *gate* is a filter that lets through only the positions that a worker owns. The pipeline is walked
from its end. An operation that gives the same examples on any division of its input stays after the
gate. The walk stops at the first whose elements depend on which examples are neighbours: that one
and all before it become the *head*, which every worker runs alike, less the maps that can be moved
behind it.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import stages
from dsrun.frameworks.tensorflow.graph.nodes import Node, const, rewrite, walk
from dsrun.frameworks.tensorflow.plan.common import positions, seeds
from dsrun.frameworks.tensorflow.plan.common.caches import WorkerCache
from dsrun.frameworks.tensorflow.plan.common.estimates import (
    Costs,
    are_small,
    count,
    may_not_end,
    never_ends,
)
from dsrun.frameworks.tensorflow.plan.common.operations import (
    Functions,
    Kind,
    argument,
    drop_remainder_index,
    is_a,
    kind_of,
    public_name,
    sources_of,
    stem,
)
from dsrun.frameworks.tensorflow.plan.common.plan import Setting
from dsrun.frameworks.tensorflow.plan.common.positions import Aligned, Aligner, is_one_to_one
from dsrun.frameworks.tensorflow.plan.unordered import worker_stages
from dsrun.frameworks.tensorflow.plan.unordered.labelling import Labelled, Unlabelled
from dsrun.frameworks.tensorflow.runner.unordered import callbacks
from dsrun.net.messages.data import CacheSpec
from dsrun.net.messages.workers import GateSizes

_ALL = 1 << 40


class CannotDivide(Exception):
    """The pipeline can't be divided among workers. The text says why."""


@dataclasses.dataclass(frozen=True)
class _Demand:
    """What the operations after a point need from the gate before it."""

    same_elements: bool = False  # Batches count as examples here, so their boundaries matter.
    lossy: bool = False
    unit: int = 1  # Positions that must go to one worker together, to fill a batch.
    dealt: int = 1  # Positions that a worker takes at once to fill its buffers.
    fans_out: bool = False
    is_repeated: bool = False
    is_endless: bool = False  # It is repeated for ever.
    shuffled: int = 0  # The buffer of a shuffle that mixes these very elements.
    is_cached: bool = False

    def but(self, **changes: int | bool) -> _Demand:
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class _Gated:
    """A node after its gates have been put in."""

    node: Node
    in_units: bool = False  # Workers get runs of neighbours that start at multiples of the unit.


class GatePlacer:
    """Walks a pipeline from its end, and puts each gate as early as the meaning allows."""

    def __init__(
        self,
        functions: Functions,
        setting: Setting,
        is_loose: bool,
        steps: Unlabelled,
        wanted: Mapping[str, WorkerCache],
    ) -> None:
        """`is_loose` allows an error to cost other neighbours than it does locally."""
        workers, optimize = setting.workers, setting.optimize
        self._is_loose, self._steps, self._seeks = is_loose, steps, setting.traces
        self._joins = self._repeats = 0
        self._setting, self._wanted = setting, dict(wanted)
        self._sizes: list[GateSizes] = []
        self.caches: dict[str, CacheSpec] = {}  # Those that workers keep, by their nodes' names.
        self._functions = functions
        self._workers = workers
        self._optimize = optimize
        self._costs = Costs(functions, workers, by_record=not setting.traces)
        aligner = Aligner(optimize, self._costs.is_quick) if optimize else Aligner(optimize)
        self._align = aligner.align
        self.heads: list[Node] = []
        self.gated: list[Node] = []  # Whose elements each head's positions stand for.
        self.sought: list[int] = []  # These two are as in Tracing.
        self.repeats: list[tuple[list[int], list[int]]] = []
        self.blockers: list[Node] = []  # Operations that keep costly work in a head.
        self.mixed: list[Node] = []  # Batches that hold other neighbours than they do locally.

    def split(self, root: Node, *, same_elements: bool = False) -> Node:
        return self._split(root, _Demand(same_elements)).node

    def _split(self, node: Node, demand: _Demand) -> _Gated:
        rules: dict[Kind, Callable[[Node, _Demand], _Gated | None]] = {
            Kind.MAP: self._map,
            Kind.HINT: self._hint,
            Kind.ELEMENTWISE: self._elementwise,
            Kind.IGNORE_ERRORS: lambda n, d: self._elementwise(n, d.but(lossy=True)),
            Kind.EXPAND: self._expand,
            Kind.BATCH: self._batch,
            Kind.REGROUP: self._regroup,
            Kind.SHUFFLE: self._shuffle,
            Kind.REPEAT: self._repeat,
            Kind.CONCATENATE: self._union,
            Kind.CHOOSE: self._union,
        }
        if node.name in self._wanted and (cached := self._cache(node, demand)):
            return cached
        rule = rules.get(kind_of(node.op))
        return (rule and rule(node, demand)) or self._gate(node, demand)

    def _gate(self, node: Node, demand: _Demand) -> _Gated:
        aligned = self._align(node, demand.lossy)
        for other in walk(aligned.head):
            if op := self._functions.unrepeatable_op(other):
                raise CannotDivide(
                    f"{public_name(node.op)} needs its whole input, and workers can't each repeat "
                    f"the {public_name(other.op)} before it, which runs {public_name(op)}"
                )
        if not self._costs.is_cheap(aligned.head, to_shuffle=True):
            self.blockers.append(node)
        total = count(aligned.head)
        total = int(total) if total is not None and total < _ALL else -1
        largest = 0 if self._optimize else 1
        if demand.fans_out:  # A burst of claims says little about how long each one will take.
            inputs = min(count(aligned.head, one_pass=True) or 0, _ALL)
            largest = max(1, int(inputs) // (64 * self._workers))
        number, head = len(self.heads), aligned.head
        if demand.is_cached and demand.shuffled:
            # A worker's share stays the same, so it must be a fair sample and not a run of rows.
            head = seeds.shuffled_once(head, demand.shuffled)
        self.heads.append(head)
        if self._seeks and not (demand.is_repeated or demand.lossy):
            start = const(0, name=callbacks.start_node(number))
            head = positions.seek(head, start, in_stretches=True)
            self.sought.append(number)
        sizes = demand.unit, min(demand.dealt, _ALL), total, largest
        owned = worker_stages.gated(head, number, sizes, has_labels=self._steps.has_labels)
        self._sizes.append(GateSizes(*sizes))
        self.gated.append(node)
        for step in aligned.maps:
            owned = self._steps.on(step, owned)
        return _Gated(owned, in_units=True)

    def _follows_a_cache(self, node: Node) -> bool:
        """Then the gate comes before that cache, however cheap the work after it."""
        return bool(self._wanted) and any(other.name in self._wanted for other in walk(node))

    def _cache(self, node: Node, demand: _Demand) -> _Gated | None:
        """`node` makes what a cache holds. Where that can't be kept, what it reads may be."""
        wanted, first = self._wanted.pop(node.name), len(self.heads)
        if demand.lossy or demand.is_cached:
            return None
        head = self._align(node, False).head
        is_mapped = self._costs.is_cheap(head, to_shuffle=bool(demand.shuffled))
        unit = demand.unit if is_mapped else 1
        below = demand.but(same_elements=True, unit=unit, dealt=unit, is_cached=True)
        if not (is_mapped or self._divides_simply(node, below)):
            if len(sources_of(node)) == 1:
                self._wanted[node.inputs[0].name] = wanted
            return None
        source = (self._gate if is_mapped else self._split)(node, below).node
        kept = worker_stages.cached(
            source, len(self.caches), demand.dealt, is_repeated=demand.is_repeated
        )
        gates = dict(list(enumerate(self._sizes))[first:])
        self.caches[wanted.node] = CacheSpec(wanted.name, gates)
        return _Gated(kept) if is_mapped else self._joined(node, kept, demand)

    def _divides_simply(self, node: Node, demand: _Demand) -> bool:
        """Whether all its work is divided, in one pass, and each example stays on its worker."""
        trial = GatePlacer(self._functions, self._setting, self._is_loose, Unlabelled(), {})
        try:
            trial._split(node, demand)
        except CannotDivide:
            return False
        return not (trial.blockers or trial._joins or trial._repeats)

    def _after(self, node: Node, demand: _Demand) -> _Gated:
        """Run `node` after the gate, where it breaks up runs of neighbours."""
        below = self._split(node.inputs[0], demand.but(unit=1)).node
        return self._joined(node, self._steps.on(node, below, lossy=demand.lossy), demand)

    def _joined(self, node: Node, divided: Node, demand: _Demand) -> _Gated:
        """A join comes as early as it can, where examples are likely still encoded and small."""
        if demand.unit == 1 or never_ends(node):
            return _Gated(divided)
        return _Gated(worker_stages.in_whole_batches(divided, self._new_join(demand), demand.unit))

    def _new_join(self, demand: _Demand) -> worker_stages.Join:
        self._joins += 1
        return worker_stages.Join(self._joins - 1, demand.is_endless, self._steps.has_labels)

    def _map(self, node: Node, demand: _Demand) -> _Gated | None:
        if not is_one_to_one(node):
            return None
        same_elements = demand.same_elements or collapses(node)
        below = self._split(node.inputs[0], demand.but(same_elements=same_elements))
        return _Gated(self._steps.on(node, below.node), below.in_units)

    def _hint(self, node: Node, demand: _Demand) -> _Gated:
        below = self._split(node.inputs[0], demand)
        if is_a(node, "Prefetch") and not self._costs.is_cheap(node):
            return _Gated(self._steps.on(node, below.node), below.in_units)
        return below

    def _elementwise(self, node: Node, demand: _Demand) -> _Gated:
        filters = not is_a(node, "ParseExample", "IgnoreErrors")
        return self._after(node, demand.but(same_elements=demand.same_elements or filters))

    def _expand(self, node: Node, demand: _Demand) -> _Gated | None:
        if needs_all_inputs(node, self._functions) or self._is_cheap(node):
            return None
        demand = demand.but(shuffled=0)
        if is_a(node, "Unbatch"):
            # Which examples a remainder holds then decides how many elements there are.
            is_picky = demand.same_elements and any(map(may_drop, walk(node)))
            return self._after(node, demand.but(same_elements=is_picky, dealt=1))
        dealt = 2
        if not is_a(node, "FlatMap"):  # Parallel interleave opens two more cycles ahead.
            cycle = argument(node, 1 + len(node.attrs["Targuments"].list.type))
            dealt = 3 * (cycle if cycle > 0 else 16)
        return self._after(node, demand.but(same_elements=True, dealt=dealt, fans_out=True))

    def _is_cheap(self, node: Node) -> bool:
        return self._costs.is_cheap(node) and not self._follows_a_cache(node)

    def _is_plain(self, node: Node, aligned: Aligned) -> bool:
        is_cheap = (aligned.is_quick or not aligned.regrouped) and self._costs.is_cheap(
            aligned.head
        )
        return is_cheap and not self._follows_a_cache(node)

    def _batch(self, node: Node, demand: _Demand) -> _Gated | None:
        whole = self._align(node, demand.lossy)
        # A gate costs more for each element than it does to batch the small ones of other workers.
        is_worth_it = whole.maps or (self._optimize and are_small(node.inputs[0].specs))
        if demand.same_elements or demand.unit > 1 or (is_worth_it and self._is_plain(node, whole)):
            return None
        if demand.lossy and not self._is_loose:  # An error costs the unfinished batch.
            return None
        size = argument(node, 1)
        below = self._split(
            node.inputs[0],
            demand.but(same_elements=True, unit=size, dealt=demand.dealt * size, shuffled=0),
        )
        if not below.in_units:
            self.mixed.append(node)
        return _Gated(self._steps.grouped(self._steps.on(node, below.node)))

    def _regroup(self, node: Node, demand: _Demand) -> _Gated | None:
        if demand.same_elements or (demand.lossy and not self._is_loose) or is_a(node, "Rebatch"):
            return None
        if not self._functions.only_batch(node.attrs["reduce_func"].func.name):
            return None
        self.mixed.append(node)
        divided = self._after(node, demand.but(same_elements=True)).node
        if not never_ends(node):
            divided = worker_stages.in_whole_windows(divided, self._new_join(demand))
        return _Gated(self._steps.grouped(divided))

    def _shuffle(self, node: Node, demand: _Demand) -> _Gated | None:
        is_cheap = self._costs.is_cheap(self._align(node, demand.lossy).head)
        if is_cheap and not self._follows_a_cache(node):
            return None
        # Each worker fills its buffer from dealt positions, which sample the stream evenly.
        size = argument(node, 1)
        demand = demand.but(dealt=demand.dealt + (size if size > 0 else _ALL), shuffled=size)
        source = self._split(node.inputs[0], demand).node
        if is_cheap and 0 < size < (count(node.inputs[0]) or math.inf):
            # Its input has been mixed before the cache. Together the workers hold one buffer.
            node = node.with_inputs(
                {1: const(-(-size // (self._setting.serving or self._workers)))}
            )
        return _Gated(self._steps.on(node, source))

    def _repeat(self, node: Node, demand: _Demand) -> _Gated | None:
        if self._is_plain(node, self._align(node, demand.lossy)) or count(node) == 0:
            return None
        # Which elements an error costs a batch depends on an optimization that passes don't get.
        ignoring = [node] if demand.lossy else [n for n in walk(node) if is_a(n, "IgnoreErrors")]
        if not self._is_loose and any(kind_of(n.op) is Kind.BATCH for n in walk(*ignoring)):
            return None
        is_endless = demand.is_endless or argument(node, 1) < 0
        passes = self._in_passes(node, demand.but(unit=1, is_endless=is_endless))
        if argument(node, 1) < 0 and count(node) is None:
            passes = stages.once_for_each(self._first_of(node.inputs[0]), passes)
        return self._joined(node, passes, demand)

    def _in_passes(self, node: Node, demand: _Demand) -> Node:
        """A part can start at any pass, if that alone tells the seeds and the gates' passes."""
        gates, joined, repeats, times = (
            len(self.heads),
            self._joins,
            self._repeats,
            argument(node, 1),
        )
        one_pass = self._split(node.inputs[0], demand.but(is_repeated=True)).node
        is_nested = demand.is_repeated or self._repeats > repeats or seeds.redraws(node.inputs[0])
        self._repeats += 1
        if is_nested or not self._seeks:
            return stages.once_for_each(worker_stages.passes(times), one_pass)
        first = const(0, name=callbacks.first_pass_node(len(self.repeats)))
        self.repeats.append((list(range(gates, len(self.heads))), list(range(joined, self._joins))))
        return stages.for_each(
            worker_stages.passes(times, first), lambda n: seeds.in_pass(one_pass, n)
        )

    def _first_of(self, dataset: Node) -> Node:
        """The dataset's first element, if any. A worker's empty share doesn't show it is empty."""
        in_heads = {node.name for node in walk(*self.heads)}

        def change(node: Node) -> Node:
            if is_a(node, "Shuffle", "Prefetch") and node.name not in in_heads:
                return node.inputs[0]
            # A copy draws seeds of its own.
            return dataclasses.replace(node) if seeds.is_seeded_op(node) else node

        return stages.first(rewrite(dataset, change))

    def _union(self, node: Node, demand: _Demand) -> _Gated | None:
        branches = dict(enumerate(node.inputs))
        if is_a(node, "DirectedInterleave"):
            selector = branches.pop(0)
            random = any(stem(other.op) == "Random" for other in walk(selector))
            endless = count(selector) == math.inf
            if node.attrs["stop_on_empty_dataset"].b or not (random and endless):
                return None
        if self._is_cheap(node):
            return None
        below = demand.but(unit=1)
        sources = {index: self._split(source, below).node for index, source in branches.items()}
        return self._joined(node, self._steps.united(node, sources), demand)


def on_one_worker(root: Node, steps: Labelled | None = None) -> Node:
    """The whole pipeline as the only split of its epoch."""
    once = stages.counting(1)
    owned = worker_stages.gated(once, 0, (1, 1, 1, 1), has_labels=steps is not None)
    return (
        steps.on(stages.once_for_each(once, root), owned) if steps else stages.if_any(owned, root)
    )


def may_drop(node: Node) -> bool:
    """Whether it leaves a short last batch out."""
    if is_a(node, "GroupByWindow"):
        return any(spec.shape.rank and spec.shape[0] for spec in node.specs)
    return kind_of(node.op) is Kind.BATCH and drop_remainder_index(node) is not None


def collapses(step: Node) -> bool:
    """Whether a map does away with the batch axis, which makes each batch an example."""
    given = {spec.shape[0] for spec in step.inputs[0].specs if spec.shape.rank}
    return any(
        spec.shape[0] not in {None, *given} if spec.shape.rank else spec.shape.rank == 0
        for spec in step.specs
        if spec.dtype != tf.variant
    )


def needs_all_inputs(expansion: Node, functions: Functions) -> bool:
    """Whether what one input turns into depends on the inputs before it.

    An endless dataset keeps the later ones out, and a captured shuffle changes with each use.
    """
    captured = sources_of(expansion)[1:]
    lists = [n for n in walk(expansion.inputs[0]) if kind_of(n.op) is Kind.SOURCE]
    listed = [dataset for node in lists for dataset in sources_of(node)]
    return (
        functions.repeat_for_ever(expansion)
        or any(map(may_not_end, captured + listed))
        or any(map(seeds.changes_each_time, walk(*captured)))
    )
