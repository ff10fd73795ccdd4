"""How many elements a dataset has. The counts size splits; no element's fate depends on them."""

from __future__ import annotations

import math

from dsrun.frameworks.tensorflow.graph.nodes import Node, walk
from dsrun.frameworks.tensorflow.plan.operations import (
    Kind,
    argument,
    drop_remainder_index,
    is_a,
    kind_of,
    sources_of,
)

_MAY_STOP = (Kind.SOURCE, Kind.POSITIONAL, Kind.ZIP, Kind.ORDERED, Kind.UNKNOWN)


def count(node: Node, *, one_pass: bool = False) -> float | None:
    """The number of elements (math.inf if endless), or None. `one_pass` ignores repeats."""
    kind = kind_of(node.op)
    if kind is Kind.SOURCE:
        return _source_count(node)
    sources = sources_of(node) if kind in (Kind.ZIP, Kind.CONCATENATE) else node.inputs[:1]
    known = [n for other in sources if (n := count(other, one_pass=one_pass)) is not None]
    if not known or len(known) < len(sources):
        return None
    n = known[0]
    if kind is Kind.ZIP:
        return min(known)
    if kind is Kind.CONCATENATE:
        return sum(known)
    if kind in (Kind.MAP, Kind.SHUFFLE, Kind.CACHE, Kind.HINT) or is_a(node, "Scan"):
        return n
    if kind not in (Kind.POSITIONAL, Kind.REPEAT, Kind.BATCH):
        return None
    size = math.inf if argument(node, 1) < 0 else argument(node, 1)
    if kind is Kind.REPEAT:
        return n if one_pass or not n else size and n * size
    if is_a(node, "Take"):
        return min(n, size)
    if is_a(node, "Skip"):
        return n - size if n > size else 0
    if n == math.inf:
        return n
    if is_a(node, "Shard"):
        return len(range(argument(node, 2), int(n), argument(node, 1)))
    return n // size if drop_remainder_index(node) else -(-n // size)


def may_not_end(node: Node) -> bool:
    return any(
        is_a(other, "Random", "ShuffleAndRepeat")
        or (is_a(other, "Repeat") and argument(other, 1) < 0)
        for other in walk(node)
    )


def never_ends(node: Node) -> bool:
    """Whether a repeat without end lies before the node, and nothing between them can stop it."""
    kind = kind_of(node.op)
    if kind is Kind.REPEAT and argument(node, 1) < 0:
        return True
    stops = kind is Kind.CHOOSE and node.attrs["stop_on_empty_dataset"].b
    if kind in _MAY_STOP or stops:
        return count(node) == math.inf
    if kind is Kind.CHOOSE:
        return never_ends(node.inputs[0]) and any(map(never_ends, node.inputs[1:]))
    return any(map(never_ends, node.inputs if kind is Kind.CONCATENATE else node.inputs[:1]))


def is_guessed(node: Node, cardinality: int) -> bool:
    """Whether TensorFlow may wrongly take `node` for endless, in a pipeline of this cardinality."""
    if is_a(node, "DirectedInterleave"):  # Any mix with an endless stream, even one that stops.
        endless = [may_not_end(stream) for stream in node.inputs[1:]]
        stops = node.attrs["stop_on_empty_dataset"].b and not all(endless)
        return any(endless) and (stops or count(node.inputs[0]) != math.inf)
    # A repeat of what may be empty, which is harmless until a count is derived from it.
    for_ever = is_a(node, "Repeat") and argument(node, 1) < 0
    return for_ever and cardinality >= 0 and count(node) is None


def _source_count(node: Node) -> float | None:
    if is_a(node, "Range"):
        start, stop, step = (argument(node, index) for index in range(3))
        return max(0, -((start - stop) // step))
    if is_a(node, "TensorSlice"):
        column = node.inputs[0]
        if column.op == "Pack":  # Its rows are datasets.
            return len(column.inputs)
        return column.attrs["value"].tensor.tensor_shape.dim[0].size
    if is_a(node, "List"):
        return len(node.inputs) // len(node.specs)
    if is_a(node, "Tensor"):
        return 1
    return math.inf if is_a(node, "Random") else None
