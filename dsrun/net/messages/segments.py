"""What an ordered tf.data stream asks of its runners, and what they answer.

An *ordered* stream gives its elements in the order that the pipeline has locally. *Runners* are the
workers' processes that do its costly steps. A *segment* is a run of such steps, which runners apply
to inputs that the trainer sends, such as `load` in `from_tensor_slices(names).map(load).batch(32)`.
A *lane* is what comes of one input, such as a file, where that is read bit by bit from one runner.
A *stamp* is a checksum of a file, with the time at which it was opened.

These structs travel as the task, the requests and the answers of a loader (see `net.payload`).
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
    # Its elements are fetched one at a time, since an error must cost no other element, and nothing
    # may be run again to find which one failed.
    goes_singly: bool
    may_vary: bool  # A second run of a lane may give other elements.
    # Its graph differs in each epoch: it has seeds, or Python code whose copy starts anew.
    is_per_epoch: bool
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

    chain: int  # This number stands for the epoch. The trainer releases it at the epoch's end.
    constants: dict[str, int]  # By the names of their nodes.


class Ask(Struct, tag=True):
    """Asks for all that comes of some inputs, or for a part of a lane. The inputs follow."""

    segment: int
    epoch: EpochValues
    key: int  # Seeds the random draws of the first input, or of the lane's first element.
    # With an element's key, these seed Python's random generators. If empty, they are not seeded.
    salts: list[int]
    offset: int = 0  # In the lane.
    count: int = 0  # How many of the lane's elements are wanted.
    first_checksum: Optional[int] = None  # Of the lane's first element, once that is known.
    stamps: list[int] = []  # Of the files that the lane has opened, as far as that is known.
    keeps: bool = False  # The runner should cache the answer, since later passes will ask for it.
    # The runner is to take the lane over, so it only reads up to `offset`.
    only_seeks: bool = False


class Made(Struct, tag=True):
    """The answer. Each item is an error, or the number of elements in the next group of arrays."""

    segment: int
    items: list[Union[int, Failure]]
    making_s: float
    width: int  # How many inputs the runner has worked on at once.
    ended: bool = False  # The lane has no more.
    # For a lane that may vary, these are the checksums of its first element, of all elements before
    # this part, and of all up to the end of this part.
    checksums: Optional[tuple[int, int, int]] = None
    stamps: list[int] = []
    changes: dict[int, list[str]] = {}  # The variables that Python code has changed, by its step.
    is_kept: bool = False  # The runner's cache has this answer.
    cache_bytes: int = 0  # The size of the runner's cache, if it was asked to keep this.
