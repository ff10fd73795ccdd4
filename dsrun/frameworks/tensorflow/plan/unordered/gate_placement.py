"""Puts gates into a pipeline, so that the workers together give each of its examples once.

Every worker runs the same graph. A *gate* is a filter in it that lets through only the positions
which the coordinator has given to that worker. All that comes before a gate is its *head*: every
worker computes it in full, so it should be cheap. All that comes behind it is *divided*: each
worker runs it on its own share.

    range(1000).shuffle(100) | gate | .map(decode).filter(is_good)
    head, on every worker             divided

The pipeline is walked from its end. An operation that gives the same examples however its input is
divided stays behind the gate, and the walk goes on to its input. The walk stops at the first
operation that needs its whole input, such as take or zip, or where the rest is cheap. That rest
becomes the head, less the maps that can be moved behind the gate (see common.positions). A pipeline
that joins several sources may get a gate in each branch.

Each worker's share would end in a short batch of its own. A *join* prevents that: it moves the
workers' leftover examples to one of them (see worker_stages).

An *expansion* is a step that turns each element into several, such as an interleave over files. A
*pass* is one reading of a repeat's input. A *label* travels with an element behind the gate, and
holds the ids of its examples (see labelling). The coordinator *deals* the first positions at a gate
evenly to all workers, and they claim the later ones in ranges called *splits*.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import stages
from dsrun.frameworks.tensorflow.graph.nodes import Node, const, rewrite, walk
from dsrun.frameworks.tensorflow.plan.common import estimates, positions, seeds
from dsrun.frameworks.tensorflow.plan.common.caches import WorkerCache
from dsrun.frameworks.tensorflow.plan.common.operations import (
    Functions,
    Kind,
    argument,
    drops_remainder,
    first_tuning_input,
    is_a,
    kind_of,
    listed_datasets,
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

_UNLIMITED = 1 << 40  # More positions than any finite dataset has.
_UNKNOWN_TOTAL, _ANY_SPLIT_SIZE = -1, 0  # What GateSizes has for "not known" and "no limit".


class CannotDivideError(Exception):
    """The pipeline can't be divided among workers. The text says why."""


@dataclasses.dataclass(frozen=True)
class _Needs:
    """What the operations after some point of the pipeline need from the gate before it."""

    # The elements here must be the local ones. So if they are batches, they can't be regrouped.
    same_elements: bool = False
    lossy: bool = False  # Errors are ignored further on, so any step may drop an element.
    unit: int = 1  # Positions that must go to one worker together, to fill a batch.
    dealt: int = 1  # Positions to deal to each worker, which it takes at once to fill its buffers.
    is_expanded: bool = False  # Each element turns into many, as a file name does into records.
    is_repeated: bool = False  # A repeat comes further on.
    is_endless: bool = False  # It is repeated for ever.
    shuffle_buffer: int = 0  # The buffer size of a later shuffle of these very elements, or 0.
    is_cached: bool = False  # Each worker keeps its share for later passes.

    def but(self, **changes: Any) -> _Needs:
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True)
class _Divided:
    """A dataset with its gates put in, which gives one worker's share of the elements."""

    node: Node
    # Its elements come in runs that are consecutive in a local run too, so batching them gives the
    # local batches.
    has_local_neighbours: bool = False


class GatePlacer:
    """Walks a pipeline from its end, and puts each gate as early as the meaning allows.

    Each `_divide_*` method is the rule for one kind of operation. It divides the operation's input
    and puts the operation behind that. Or it returns None, and the operation becomes the end of a
    head. After `place_gates`, the public attributes say what was done.
    """

    def __init__(
        self,
        functions: Functions,
        setting: Setting,
        builder: Unlabelled,
        caches_to_keep: Mapping[str, WorkerCache],
        *,
        may_lose_others: bool,
    ) -> None:
        """`builder` rebuilds the operations behind the gates, with or without labels.

        The pipeline's cache() calls have been taken out. `caches_to_keep` has those that workers
        should make up for, by the name of the node before each.

        With `batch().ignore_errors()`, an error also costs the examples that were batched with the
        bad one. `may_lose_others` allows those to be other examples than in a local run.
        """
        self._functions, self._setting, self._builder = functions, setting, builder
        self._caches_to_keep = dict(caches_to_keep)
        self._may_lose_others = may_lose_others
        self._costs = estimates.Costs(
            functions, setting.workers, by_record=not setting.wants_labels
        )
        self._align = Aligner(setting.optimize, self._costs).align
        self._join_count = self._repeat_count = 0
        self._sizes: list[GateSizes] = []
        self.heads: list[Node] = []  # One for each gate, by its number.
        self.gated: list[Node] = []  # The user's dataset whose positions each gate counts.
        self.caches: dict[str, CacheSpec] = {}  # Those that workers keep, by their nodes' names.
        self.sought: list[int] = []  # The gates whose heads can start at any position.
        # The gates and the joins inside each repeat that can start at any pass.
        self.repeats: list[tuple[list[int], list[int]]] = []
        # Operations that need their whole input, and so keep costly work in a head.
        self.blockers: list[Node] = []
        self.mixed: list[Node] = []  # Batches that hold other neighbours than they do locally.

    def place_gates(self, root: Node, *, same_elements: bool) -> Node:
        """The graph that each worker runs. With `same_elements`, batches stay the local ones."""
        return self._divide(root, _Needs(same_elements=same_elements)).node

    def _divide(self, node: Node, needs: _Needs) -> _Divided:
        """Applies the rule for the node's kind, or else puts a gate right after the node."""
        rules: dict[Kind, Callable[[Node, _Needs], _Divided | None]] = {
            Kind.MAP: self._divide_map,
            Kind.HINT: self._divide_hint,
            Kind.ELEMENTWISE: self._divide_elementwise,
            Kind.IGNORE_ERRORS: lambda n, d: self._divide_elementwise(n, d.but(lossy=True)),
            Kind.EXPAND: self._divide_expansion,
            Kind.BATCH: self._divide_batch,
            Kind.REGROUP: self._divide_regrouping,
            Kind.SHUFFLE: self._divide_shuffle,
            Kind.REPEAT: self._divide_repeat,
            Kind.CONCATENATE: self._divide_union,
            Kind.CHOOSE: self._divide_union,
        }
        if node.name in self._caches_to_keep and (cached := self._divide_cached(node, needs)):
            return cached
        rule = rules.get(kind_of(node.op))
        return (rule and rule(node, needs)) or self._add_gate(node, needs)

    def _add_gate(self, node: Node, needs: _Needs) -> _Divided:
        """Makes `node` a head with a gate after it, and moves what maps it can behind that gate."""
        aligned = self._align(node, needs.lossy)
        number, head = len(self.heads), aligned.head
        for other in walk(head):
            if op := self._functions.unrepeatable_op(other):
                raise CannotDivideError(
                    f"{public_name(node.op)} needs its whole input, and workers can't each repeat "
                    f"the {public_name(other.op)} before it, which runs {public_name(op)}"
                )
        if not self._costs.is_cheap(head, to_shuffle=True):
            self.blockers.append(node)
        sizes = self._gate_sizes(head, needs)
        if needs.is_cached and needs.shuffle_buffer:
            # A worker's share stays the same, so it must be a fair sample and not a run of rows.
            head = seeds.shuffled_once(head, needs.shuffle_buffer)
        self.heads.append(head)
        self.gated.append(node)
        self._sizes.append(GateSizes(*sizes))
        # Let a worker that starts late, or resumes, jump to its first position. The constant is set
        # when it starts. That needs a head that is read once, and in which no error is ignored.
        if self._setting.wants_labels and not (needs.is_repeated or needs.lossy):
            start = const(0, name=callbacks.start_node(number))
            head = positions.seek(head, start, in_stretches=True)
            self.sought.append(number)
        share = worker_stages.gated(head, number, sizes, has_labels=self._builder.has_labels)
        for step in aligned.maps:
            share = self._builder.on(step, share)
        return _Divided(share, has_local_neighbours=True)

    def _gate_sizes(self, head: Node, needs: _Needs) -> tuple[int, int, int, int]:
        """The fields of GateSizes, by which the coordinator sizes the splits of this head."""
        length = estimates.count(head)
        total = int(length) if length is not None and length < _UNLIMITED else _UNKNOWN_TOTAL
        # The most positions in one split. The coordinator otherwise sizes splits by their time.
        largest = _ANY_SPLIT_SIZE if self._setting.optimize else 1
        # An interleave claims many inputs in a burst, which says little about how long each will
        # take. So splits are kept small enough for each worker to get about 64 of them.
        if needs.is_expanded:
            inputs = min(estimates.count(head, one_pass=True) or 0, _UNLIMITED)
            largest = max(1, int(inputs) // (64 * self._setting.workers))
        return needs.unit, min(needs.dealt, _UNLIMITED), total, largest

    def _behind_gate(self, node: Node, needs: _Needs) -> _Divided:
        """Divides the input of a node that changes the number of elements, and adds the node.

        Groups of positions at the gate then no longer make whole batches, so a join may have to
        follow.
        """
        below = self._divide(node.inputs[0], needs.but(unit=1)).node
        return self._with_join(node, self._builder.on(node, below, lossy=needs.lossy), needs)

    def _with_join(self, node: Node, divided: Node, needs: _Needs) -> _Divided:
        """Adds a join to the divided form of `node`, if batches are made of it later.

        A join comes as early as it can, where examples are likely still encoded and small.
        """
        if needs.unit == 1 or estimates.never_ends(node):
            return _Divided(divided)
        join = self._new_join(needs)
        return _Divided(worker_stages.with_batches_joined(divided, join, needs.unit))

    def _new_join(self, needs: _Needs) -> worker_stages.Join:
        self._join_count += 1
        return worker_stages.Join(self._join_count - 1, needs.is_endless, self._builder.has_labels)

    def _divide_map(self, node: Node, needs: _Needs) -> _Divided | None:
        """Puts a map behind the gate, unless it may end the dataset early."""
        if not is_one_to_one(node):
            return None
        same_elements = needs.same_elements or removes_batch_axis(node)
        below = self._divide(node.inputs[0], needs.but(same_elements=same_elements))
        return _Divided(self._builder.on(node, below.node), below.has_local_neighbours)

    def _divide_hint(self, node: Node, needs: _Needs) -> _Divided:
        """Drops an operation that changes no element, unless it prefetches costly work."""
        below = self._divide(node.inputs[0], needs)
        if is_a(node, "Prefetch") and not self._costs.is_cheap(node):
            return _Divided(self._builder.on(node, below.node), below.has_local_neighbours)
        return below

    def _divide_elementwise(self, node: Node, needs: _Needs) -> _Divided:
        """Divides a filter, parse_example or ignore_errors.

        A filter must see the local elements: `batch(8).filter(f)` would keep other examples if the
        batches were made up differently.
        """
        filters = not is_a(node, "ParseExample", "IgnoreErrors")
        return self._behind_gate(node, needs.but(same_elements=needs.same_elements or filters))

    def _divide_expansion(self, node: Node, needs: _Needs) -> _Divided | None:
        """Divides the inputs of a flat_map, interleave or unbatch, such as a list of files."""
        if needs_all_inputs(node, self._functions) or self._is_cheap_to_repeat(node):
            return None
        needs = needs.but(shuffle_buffer=0)
        if is_a(node, "Unbatch"):
            # An unbatch undoes the batching, so other batches do no harm, unless short ones were
            # dropped. Which examples those hold may then decide how many elements there are.
            same_batches = needs.same_elements and any(map(_loses_examples, walk(node)))
            return self._behind_gate(node, needs.but(same_elements=same_batches, dealt=1))
        # Deal each worker as many inputs as it opens at once: two for a flat_map. A parallel
        # interleave opens its cycle and two more ahead. An automatic cycle length is taken to be
        # 16.
        dealt = 2
        if not is_a(node, "FlatMap"):
            cycle = argument(node, first_tuning_input(node))
            dealt = 3 * (cycle if cycle > 0 else 16)
        return self._behind_gate(node, needs.but(same_elements=True, dealt=dealt, is_expanded=True))

    def _divide_batch(self, node: Node, needs: _Needs) -> _Divided | None:
        """Has each worker batch its own examples, unless the gate should pick whole batches.

        It must pick whole batches where later steps need the local batches, or batch them again. It
        also does where that is faster, as for `from_tensor_slices(rows).batch(32)`.
        """
        whole = self._align(node, needs.lossy)
        # A gate costs time for each element. Batching all the row numbers or small elements first,
        # even those of other workers, costs less.
        is_faster_whole = whole.maps or (
            self._setting.optimize and estimates.are_small(node.inputs[0].specs)
        )
        if needs.same_elements or needs.unit > 1:
            return None
        if is_faster_whole and self._can_be_head(node, whole):
            return None
        # An ignored error costs the unfinished batch, which must hold the local examples.
        if needs.lossy and not self._may_lose_others:
            return None
        size = argument(node, 1)
        below = self._divide(
            node.inputs[0],
            needs.but(same_elements=True, unit=size, dealt=needs.dealt * size, shuffle_buffer=0),
        )
        if not below.has_local_neighbours:
            self.mixed.append(node)
        return _Divided(self._builder.grouped(self._builder.on(node, below.node)))

    def _divide_regrouping(self, node: Node, needs: _Needs) -> _Divided | None:
        """Divides a group_by_window that only batches its windows, as bucketing does.

        Each worker then buckets its own examples, so its batches are not the local ones. Any other
        group_by_window, and any rebatch, needs its whole input.
        """
        if (
            needs.same_elements
            or (needs.lossy and not self._may_lose_others)
            or is_a(node, "Rebatch")
        ):
            return None
        if not self._functions.only_batch(node.attrs["reduce_func"].func.name):
            return None
        self.mixed.append(node)
        divided = self._behind_gate(node, needs.but(same_elements=True)).node
        if not estimates.never_ends(node):
            divided = worker_stages.with_windows_joined(divided, self._new_join(needs))
        return _Divided(self._builder.grouped(divided))

    def _divide_shuffle(self, node: Node, needs: _Needs) -> _Divided | None:
        """Has each worker shuffle its own share, where the shuffle's input is costly or cached.

        Otherwise every worker runs the whole shuffle in the head, which gives the local order.
        """
        is_cheap = self._costs.is_cheap(self._align(node, needs.lossy).head)
        if is_cheap and not self._follows_a_cache(node):
            return None
        # Each worker fills its buffer from dealt positions, which sample the stream evenly.
        size = argument(node, 1)
        needs = needs.but(
            dealt=needs.dealt + (size if size > 0 else _UNLIMITED), shuffle_buffer=size
        )
        source = self._divide(node.inputs[0], needs).node
        # A cheap input gets here only if it is cached, and `_add_gate` has then shuffled it once
        # already. So each worker needs only its part of the buffer.
        if is_cheap and 0 < size < (estimates.count(node.inputs[0]) or math.inf):
            # Its input has been mixed before the cache. Together the workers hold one buffer.
            workers = self._setting.serving or self._setting.workers
            node = node.with_inputs({1: const((size + workers - 1) // workers)})
        return _Divided(self._builder.on(node, source))

    def _divide_repeat(self, node: Node, needs: _Needs) -> _Divided | None:
        """Puts the gates inside a repeat, so that each of its passes is divided anew."""
        if self._can_be_head(node, self._align(node, needs.lossy)) or estimates.count(node) == 0:
            return None
        # Which elements an ignored error costs a batch depends on whether TensorFlow fuses the
        # batch with its map, and it does not optimize the input of the loop in `_in_passes`. So a
        # repeat of batches whose errors are ignored is not divided.
        ignoring = [node] if needs.lossy else [n for n in walk(node) if is_a(n, "IgnoreErrors")]
        if not self._may_lose_others and any(kind_of(n.op) is Kind.BATCH for n in walk(*ignoring)):
            return None
        is_endless = needs.is_endless or argument(node, 1) < 0
        passes = self._in_passes(node, needs.but(unit=1, is_endless=is_endless))
        if argument(node, 1) < 0 and estimates.count(node) is None:
            passes = stages.once_for_each(self._first_element_of(node.inputs[0]), passes)
        return self._with_join(node, passes, needs)

    def _in_passes(self, repeat: Node, needs: _Needs) -> Node:
        """Replaces a repeat by a loop that runs its divided input once for each pass.

        Where it can, it lets a worker start the loop at any pass, by a constant that is set when
        the worker starts, and lists the loop in `repeats`. For that, the pass's number alone must
        tell the seeds of the shuffles and the passes of the gates, which is not so where repeats
        are nested.
        """
        first_gate, first_join = len(self.heads), self._join_count
        repeats_before = self._repeat_count
        source, times = repeat.inputs[0], argument(repeat, 1)
        one_pass = self._divide(source, needs.but(is_repeated=True)).node
        has_inner_repeat = self._repeat_count > repeats_before or seeds.redraws(source)
        self._repeat_count += 1
        if needs.is_repeated or has_inner_repeat or not self._setting.wants_labels:
            return stages.once_for_each(worker_stages.pass_numbers(times), one_pass)
        first_pass = const(0, name=callbacks.first_pass_node(len(self.repeats)))
        gates, joins = range(first_gate, len(self.heads)), range(first_join, self._join_count)
        self.repeats.append((list(gates), list(joins)))
        numbers = worker_stages.pass_numbers(times, first_pass)
        return stages.for_each(numbers, lambda number: seeds.in_pass(one_pass, number))

    def _first_element_of(self, dataset: Node) -> Node:
        """The undivided dataset's first element, if it has one.

        An endless repeat of an empty dataset must end, and a worker can't tell that from its own
        share.
        """
        in_heads = {node.name for node in walk(*self.heads)}

        def change(node: Node) -> Node:
            """Drops shuffles and prefetches that are in no head, since they read ahead."""
            if is_a(node, "Shuffle", "Prefetch") and node.name not in in_heads:
                return node.inputs[0]
            # The other shuffles are copied, so that this look uses up none of the real ones' seeds.
            return dataclasses.replace(node) if seeds.is_seeded_op(node) else node

        return stages.first(rewrite(dataset, change))

    def _divide_union(self, node: Node, needs: _Needs) -> _Divided | None:
        """Divides each branch of a concatenate, or of a random mix that reads all to the end.

        The mix is a sample_from_datasets without stop_on_empty_dataset. Its first input, the
        selector, is an endless random dataset. Any other mix goes by position, and needs its whole
        input.
        """
        branches = dict(enumerate(node.inputs))
        if is_a(node, "DirectedInterleave"):
            selector = branches.pop(0)
            random = any(stem(other.op) == "Random" for other in walk(selector))
            endless = estimates.count(selector) == math.inf
            if node.attrs["stop_on_empty_dataset"].b or not (random and endless):
                return None
        if self._is_cheap_to_repeat(node):
            return None
        below = needs.but(unit=1)
        sources = {index: self._divide(source, below).node for index, source in branches.items()}
        return self._with_join(node, self._builder.united(node, sources), needs)

    def _divide_cached(self, node: Node, needs: _Needs) -> _Divided | None:
        """Divides `node`, which a cache() followed, and has each worker keep its share.

        Workers can't keep a cache whose errors are ignored further on, or that comes before another
        kept cache. The result is then None. It is also None if the work up to `node` can't be fully
        divided. The cache then moves back to the node's input, so that at least the earlier work
        may be kept.
        """
        wanted, first = self._caches_to_keep.pop(node.name), len(self.heads)
        if needs.lossy or needs.is_cached:
            return None
        head = self._align(node, lossy=False).head
        has_cheap_head = self._costs.is_cheap(head, to_shuffle=bool(needs.shuffle_buffer))
        # After a cheap head, only one-to-one maps lie between the gate and the cache. So the gate
        # can give whole batches' worth, and no join is needed.
        unit = needs.unit if has_cheap_head else 1
        below = needs.but(same_elements=True, unit=unit, dealt=unit, is_cached=True)
        if not (has_cheap_head or self._can_cache_share(node, below)):
            if len(sources_of(node)) == 1:
                self._caches_to_keep[node.inputs[0].name] = wanted
            return None
        divided = self._add_gate(node, below) if has_cheap_head else self._divide(node, below)
        kept = worker_stages.cached(
            divided.node, len(self.caches), needs.dealt, is_repeated=needs.is_repeated
        )
        gates = dict(list(enumerate(self._sizes))[first:])
        self.caches[wanted.node] = CacheSpec(wanted.name, gates)
        return _Divided(kept) if has_cheap_head else self._with_join(node, kept, needs)

    def _can_cache_share(self, node: Node, needs: _Needs) -> bool:
        """Whether all work up to the node is divided, without a repeat or a join.

        A join would move examples to another worker. A separate placer tries it out.
        """
        trial = GatePlacer(
            self._functions, self._setting, Unlabelled(), {}, may_lose_others=self._may_lose_others
        )
        try:
            trial._divide(node, needs)
        except CannotDivideError:
            return False
        return not (trial.blockers or trial._join_count or trial._repeat_count)

    def _follows_a_cache(self, node: Node) -> bool:
        """Whether a cache to keep lies before the node. The gate must then come before that."""
        wanted = self._caches_to_keep
        return bool(wanted) and any(other.name in wanted for other in walk(node))

    def _is_cheap_to_repeat(self, node: Node) -> bool:
        """Whether every worker may as well compute all of this dataset."""
        return self._costs.is_cheap(node) and not self._follows_a_cache(node)

    def _can_be_head(self, node: Node, aligned: Aligned) -> bool:
        """Whether a gate right after the node gives a cheap head, and maps that are no slower."""
        if aligned.regrouped and not aligned.is_quick:
            return False
        return self._costs.is_cheap(aligned.head) and not self._follows_a_cache(node)


def on_one_worker(root: Node, builder: Labelled | None = None) -> Node:
    """The whole pipeline behind a gate with one position, so that a single worker runs it.

    With a `builder`, its elements are labelled as if they were the records of a single file.
    """
    once = stages.counting(1)
    share = worker_stages.gated(once, 0, (1, 1, 1, 1), has_labels=builder is not None)
    if builder is None:
        return stages.if_any(share, root)
    return builder.on(stages.once_for_each(once, root), share)


def _loses_examples(node: Node) -> bool:
    """Whether the node makes batches, and leaves the short ones out."""
    if is_a(node, "GroupByWindow"):  # Its batch axis has a fixed size only if it drops remainders.
        return any(spec.shape.rank and spec.shape[0] for spec in node.specs)
    return kind_of(node.op) is Kind.BATCH and drops_remainder(node)


def removes_batch_axis(step: Node) -> bool:
    """Whether a map seems to do away with the batch axis, which makes each batch one example.

    It does if a result is a scalar, or has a fixed first dimension that none of its inputs has. In
    `batch(8).map(tf.reduce_sum)`, for example, the results depend on which examples share a batch.
    """
    given = {spec.shape[0] for spec in step.inputs[0].specs if spec.shape.rank}
    return any(
        spec.shape[0] not in {None, *given} if spec.shape.rank else spec.shape.rank == 0
        for spec in step.specs
        if spec.dtype != tf.variant
    )


def needs_all_inputs(expansion: Node, functions: Functions) -> bool:
    """Whether what an expansion makes of one input depends on the inputs before it.

    If it makes an endless dataset of one input, later inputs may never get their turn. And a
    shuffle that its function captures takes new seeds for each input.
    """
    captured = sources_of(expansion)[1:]
    listed = listed_datasets(expansion.inputs[0])
    return (
        functions.repeat_for_ever(expansion)
        or any(map(estimates.may_not_end, captured + listed))
        or any(map(seeds.changes_each_time, walk(*captured)))
    )
