"""Counts how often a pass starts each shuffle locally, which decides the next pass's orders.

A shuffle draws new seeds whenever an iterator over it is made. When that happens depends on the
operations after it, and on how far the program reads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from dsrun.frameworks.tensorflow.graph.nodes import Node, walk
from dsrun.frameworks.tensorflow.plan import seeds
from dsrun.frameworks.tensorflow.plan.counts import count
from dsrun.frameworks.tensorflow.plan.operations import Kind, argument, is_a, kind_of, sources_of

UNKNOWN = -1
_MOST = 100_000  # To get to a draw, a generator has to make all those before it.


def after_pass(root: Node, before: Sequence[int], read: float) -> list[int]:
    """Each shuffle's count of draws, once a further iterator has given `read` elements.

    Infinity stands for a pass that was read to its end. `root` is from `seeds.make_settable`.
    """
    totals = [math.nan if draws == UNKNOWN else float(draws) for draws in before]
    waiting = [(root, read + bool(read), 1.0)]  # TensorFlow reads ahead by itself.
    while waiting:
        node, asked, times = waiting.pop()
        if (number := seeds.number_of(node)) is not None:
            totals[number] += times
        waiting += [
            (source, more, times * often)
            for source, more, often in _iterators(node, asked)
            if often and any(map(seeds.is_seeded_op, walk(source)))
        ]
    return [int(total) if total <= _MOST else UNKNOWN for total in totals]


def _iterators(node: Node, asked: float) -> list[tuple[Node, float, float]]:
    """Those that a node makes of its inputs, each with how far it is read and how many there are.

    NaN stands for a number that only running the pipeline would tell.
    """
    kind, sources = kind_of(node.op), sources_of(node)
    some = asked if asked in (0, math.inf) else math.nan
    if kind is Kind.ZIP:
        lengths = [_length(source) for source in sources]
        shortest = math.nan if any(map(math.isnan, lengths)) else min(lengths) + 1
        return [(source, _least(asked, shortest), 1) for source in sources]
    if kind is Kind.CHOOSE:
        stops = node.attrs["stop_on_empty_dataset"].b
        return [(source, asked and (math.nan if stops else some), 1) for source in sources]
    if kind is Kind.CONCATENATE:
        rest = asked if asked == math.inf else asked and asked - _length(sources[0])
        return [(sources[0], asked, 1), (sources[1], rest, not rest <= 0)]
    if kind is Kind.SOURCE:
        return [(source, math.nan, math.nan) for source in sources]
    source, *captured = sources
    if kind is Kind.REPEAT:
        return _passes(source, argument(node, 1), asked)
    if is_a(node, "Take"):
        size = argument(node, 1)
        return [(source, asked if size < 0 else _least(asked, size), size != 0)]
    if kind is Kind.SHUFFLE:
        return [(source, asked + _size(node), asked != 0)]
    if is_a(node, "Skip"):
        some = asked and asked + _size(node)
    elif kind is Kind.BATCH or is_a(node, "Shard"):
        some = asked * argument(node, 1)
    elif kind in (Kind.MAP, Kind.HINT, Kind.CACHE):
        some = asked
    elif is_a(node, "TakeWhile"):
        some = asked and math.nan
    return [(source, some, 1), *((other, math.nan, math.nan) for other in captured)]


def _passes(source: Node, times: int, asked: float) -> list[tuple[Node, float, float]]:
    """TensorFlow removes repeat(1). Others start a spare pass, unless fused with a shuffle."""
    if times in (0, 1) or asked == 0:
        return [(source, asked, times != 0)]
    length, is_fused = _length(source), is_a(source, "Shuffle")
    if times > 0 and (asked == math.inf or asked > times * length):
        return [(source, math.inf, times), (source, 0, not is_fused)]
    if length == math.inf:
        return [(source, asked, 1)]
    whole = (asked - 1) // length if length else math.nan
    return [(source, math.inf, whole), (source, asked - whole * length, 1)]


def _length(node: Node) -> float:
    return math.nan if (length := count(node)) is None else length


def _size(node: Node) -> float:
    return size if (size := argument(node, 1)) >= 0 else _length(node.inputs[0])


def _least(asked: float, limit: float) -> float:
    return asked and (math.nan if math.isnan(asked + limit) else min(asked, limit))
