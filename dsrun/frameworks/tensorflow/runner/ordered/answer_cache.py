"""Replaces a pipeline's cache() on an ordered stream, by keeping a runner's answers to requests.

A *runner* is a process on a CPU host. The trainer sends it requests (`Ask`) to apply a *segment*, a
run of the pipeline's costly steps, to some inputs. In each pass over the data the trainer makes the
same requests, and sends each to the runner that has kept the answer (`Made`).

Where one input, such as a file, gives many elements, those are called a *lane*. A request then asks
for `count` of them from an `offset` on.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from dsrun.net import blobs, codec
from dsrun.net.arrays import Batch
from dsrun.net.messages.segments import Ask, Made
from dsrun.worker.runner import OVERHEAD_BYTES, CacheRoom

Answer = tuple[Made, list[np.ndarray]]
_STRING_BYTES = 48  # What a string costs in memory besides its content.


class AnswerCache:
    """The answers for one segment, each of which depends on nothing but its request."""

    def __init__(self, name: str, room: CacheRoom) -> None:
        self._name, self._room = name, room
        # By the inputs' digest, offset and count.
        self._answers: dict[tuple[str, int, int], Answer] = {}
        # For each lane that has ended, by its digest: the offset of its last request, and the
        # answer.
        self._ends: dict[str, tuple[int, Made]] = {}

    def answer(self, ask: Ask, inputs: Sequence[np.ndarray], make: Callable[[], Answer]) -> Answer:
        """The kept answer to a request, or else that of `make`, which is kept if there is room."""
        digest = _digest(inputs)
        key, (last, ending) = (digest, ask.offset, ask.count), self._ends.get(digest, (0, None))
        # The trainer asks ahead, and so past a lane's end. The lane need not be read for that.
        if ending and ask.offset > last:
            return msgspec.structs.replace(ending, items=[], checksums=None), []
        if answer := self._answers.get(key):
            self._room.count(self._name, hits=count_of(answer[0]))
            # A time of zero tells the trainer not to size later requests by this answer.
            return msgspec.structs.replace(answer[0], making_s=0.0), answer[1]
        made, arrays = make()
        made.cache_bytes = self._room.size_bytes if ask.keeps else 0
        is_sound = all(isinstance(item, int) for item in made.items)  # Errors are not kept.
        if ask.keeps and is_sound and (size_bytes := _size_bytes(arrays)) <= self._room.free_bytes:
            self._room.take(self._name, size_bytes)
            made.is_kept, self._answers[key] = True, (made, arrays)
            if made.ended:
                self._ends[digest] = ask.offset, made
        self._room.count(self._name, misses=count_of(made))
        return made, arrays


def count_of(made: Made) -> int:
    """How many elements an answer has, without its errors."""
    return sum(item for item in made.items if isinstance(item, int))


def _digest(arrays: Sequence[np.ndarray]) -> str:
    layout, buffers = codec.encode_arrays(arrays)
    return blobs.name_of([msgspec.msgpack.encode(layout), *buffers])


def _size_bytes(arrays: Sequence[np.ndarray]) -> int:
    strings = sum(array.size for array in arrays if array.dtype == object)
    return Batch(arrays).size_bytes + _STRING_BYTES * strings + OVERHEAD_BYTES * (1 + len(arrays))
