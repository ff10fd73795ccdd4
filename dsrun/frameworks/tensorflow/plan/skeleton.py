"""An ordered stream's parts: segments that workers run, and a skeleton that the trainer runs.

The skeleton has all that is cheap or depends on order. It gives each segment its inputs, and gets
the results back in the order of those. So the stream is the local one on any number of workers.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from dsrun.frameworks.tensorflow.graph import stages
from dsrun.frameworks.tensorflow.graph.nodes import (
    Node,
)
from dsrun.frameworks.tensorflow.graph.transfer import Transfer, may_be_packed
from dsrun.frameworks.tensorflow.plan.operations import (
    Kind,
    is_dataset,
    kind_of,
    public_name,
)
from dsrun.net.arrays import PLANNED

START = "dsrun_start"  # The node at which a resumed epoch leaves out what was consumed.
LANES = Transfer((stages.INDEX,))  # What a segment with lanes gives: the number of each one's feed.


@dataclasses.dataclass(eq=False)
class Segment:
    """Steps that workers apply to each element of `inputs`, which the trainer makes."""

    inputs: Node
    steps: Sequence[Node]  # Their first inputs are replaced when they are applied.
    members: Sequence[Node]  # The user's operations that the steps hold.
    lossy: bool  # Its errors are ignored further on.
    feed: Node  # The constant by which the skeleton names it.
    has_lanes: bool = False  # What comes of each input is read bit by bit, from one runner.
    is_chained: bool = False  # Its lanes are read one after the other, so one may have many inputs.
    undivided: str = ""  # Why all of it is one lane.
    is_one_of_many: bool = False  # Other shares of the data have segments like it.
    takes_batches: bool = False  # Its steps only look rows up, so they can do many at once.
    is_own: bool = False  # Of ranks that share the stream, each has other inputs for it.
    cache: str = ""  # The name of the cache for whose sake workers keep its results.

    @functools.cached_property
    def transfer(self) -> Transfer:
        specs = self.steps[-1].specs
        return Transfer(tuple(specs), None, PLANNED if may_be_packed(specs) else "")

    @functools.cached_property
    def input_transfer(self) -> Transfer:
        return Transfer(tuple(self.inputs.specs), None, PLANNED)

    @property
    def is_unknown(self) -> bool:
        return any(kind_of(node.op) is Kind.UNKNOWN for node in self.members if is_dataset(node))

    @property
    def name(self) -> str:
        return public_name((self.members or self.steps)[-1].op)


@dataclasses.dataclass
class Skeleton:
    """The trainer's graph, and the segments that it or their inputs read."""

    root: Node
    segments: list[Segment]
