"""What an ordered tf.data stream asks of its runners, inside a loader's payload and splits.

A *segment* is a run of a pipeline's costly steps, which workers apply to inputs that the trainer
sends. A *lane* is what comes of one input, such as a file, where that is read bit by bit from one
runner. A *stamp* is a checksum of a file, with the time at which it was opened.
"""

from typing import Optional, Union

from msgspec import Struct

from dsrun.net.messages.data import ConstantValue, Failure


class SegmentSpec(Struct):
    """One segment's graph. The types are those of the arrays that it takes and gives."""

    graph: bytes
    input_types: list[int]
    types: list[int]
    is_packed: bool  # Its elements travel stacked, many in one group of arrays.
    has_lanes: bool
    goes_singly: bool  # An error must cost no other element, and nothing may be run again.
    may_vary: bool  # A second run of a lane may give other elements.
    is_per_epoch: bool  # Its graph has seeds, or Python code whose copy starts anew.
    width: int  # How many inputs it works on at once. -1 stands for one on each core.
    cache: str = ""  # The name of the cache() for whose sake its answers are kept.


class Segments(Struct):
    """The payload that each runner gets once: all of a stream's segments."""

    specs: list[SegmentSpec]
    constants: dict[str, ConstantValue]  # The payload's buffers have their contents.
    modules: dict[str, str]  # The module of each operation that is not TensorFlow's own.
    compression: Optional[str]


class EpochValues(Struct):
    """What differs from epoch to epoch in a stream's graphs."""

    chain: int  # Stands for the epoch, and is released at its end.
    constants: dict[str, int]  # By the names of their nodes.


class Ask(Struct, tag=True):
    """Asks for all that comes of some inputs, or for a part of a lane. The inputs follow."""

    segment: int
    epoch: EpochValues
    key: int  # Seeds the random draws of the first input, or of the lane's first element.
    salts: list[int]  # For Python's generators. Empty where those are not keyed.
    offset: int = 0  # In the lane.
    count: int = 0  # How many of the lane's elements are wanted.
    first_checksum: Optional[int] = None  # Of the lane's first element, once that is known.
    stamps: list[int] = []  # Of the files that the lane has opened, as far as that is known.
    keeps: bool = False  # Later passes will ask for the same.
    only_seeks: bool = False  # For a runner that is to take the lane over.


class Made(Struct, tag=True):
    """The answer. Each item is an error, or the number of elements in the next group of arrays."""

    segment: int
    items: list[Union[int, Failure]]
    making_s: float
    width: int  # How many inputs the runner has worked on at once.
    ended: bool = False  # The lane has no more.
    # Of a lane that may vary: its first element, and all before and up to the end of this part.
    checksums: Optional[tuple[int, int, int]] = None
    stamps: list[int] = []
    changes: dict[int, list[str]] = {}  # The variables that Python code has changed, by its step.
    is_kept: bool = False  # The runner's cache has this answer.
    cache_bytes: int = 0  # The size of the runner's cache, if it was asked to keep this.
