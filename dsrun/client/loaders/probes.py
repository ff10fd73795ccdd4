"""Sends probes, and compares their answers, to show whether a host loads the right samples.

A *probe* is a small request to a runner, a process that loads samples, which is thrown away
afterwards. A *reading* is one runner's answers to some probes. A host's reading is compared with
that of a fork of the trainer, which has what the program would have had without dsrun. Answers are
compared as *sketches*: small trees of their fields, with hashes and sums in place of the data.
"""

from __future__ import annotations

import dataclasses
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dsrun.client.loaders import sketches
from dsrun.client.loaders.sketches import Path
from dsrun.net import codec
from dsrun.net.channel import Channel
from dsrun.net.codec import Codec
from dsrun.net.messages.data import (
    Failure,
    LoadFailed,
    Logged,
    MakeSplit,
    OpenChain,
    Progress,
    Ready,
    SplitMade,
)

# The exit statuses of a probe's process that has stopped itself to avoid a side effect: taking
# samples from a source such as a queue, or writing to memory that it shares with the trainer.
TAKES_FROM_ITS_SOURCE, WRITES_SHARED_MEMORY = 86, int(signal.SIGSEGV)

_POLL_S = 0.1
# How many of a fork's readings must agree on a field before a host's other value counts. A field
# that takes one of two values by chance is the same in all of these, and another on the host, once
# in 512 times.
_READINGS = 9


def _batch_itself(value: Any) -> Any:
    return value


class Probe(NamedTuple):
    """One request, and a `view` that picks from its answer what is to be compared.

    A request for the next items of an iterable dataset needs an `opening`, which tells the runner
    where to start. A probe that `is_of_split` repeats a request that a host has already answered
    for the trainer, and the fork's answer is compared with that very answer.
    """

    request: Any
    view: Callable[[Any], Any] = _batch_itself
    opening: Any = None
    is_of_split: bool = False


class Uncollated(NamedTuple):
    """A probe's answer where `collate_fn` raises, as it may on a part of a batch."""

    samples: Any
    error: str


@dataclasses.dataclass
class Reading:
    """One runner's answers to some probes. Each is a value with its sketch, or else a failure."""

    values: list[Any] = dataclasses.field(default_factory=list)
    sketches: list[Any] = dataclasses.field(default_factory=list)
    failures: list[Failure | None] = dataclasses.field(default_factory=list)
    collate_failure: Failure | None = None  # Set if an answer was `Uncollated`.
    making_s: float = 0.0  # The runner's time for all answers.
    receiving_s: float = 0.0  # The time that their data took to arrive.

    def add(self, value: Any, sketch: Any, failure: Failure | None = None) -> None:
        """Appends an answer. A failure is compared only by the class of its exception."""
        self.values.append(value)
        self.sketches.append(f"raises {failure.types[:1]}" if failure else sketch)
        self.failures.append(failure)

    def differences(self, other: Reading) -> list[Path]:
        """The fields in which two readings differ. Each path begins with the probe's number."""
        ours, theirs = ({str(n): s for n, s in enumerate(one.sketches)} for one in (self, other))
        return list(sketches.differences(ours, theirs))


def read(
    channel: Channel, objects: Codec, probes: Sequence[Probe], gives_up: Callable[[float], bool]
) -> Reading:
    """Sends the probes to a new runner, and collects its answers.

    Raises OSError if the runner dies, or once `gives_up` is true of the seconds so far.
    """
    reading, start = Reading(), time.monotonic()
    kinds = SplitMade, Failure, LoadFailed, Ready, Progress, Logged
    # Each probe is a series of splits (a chain) of its own, so that it starts afresh.
    for chain, probe in enumerate(probes):
        if probe.opening is not None:
            layout, buffers = objects.encode(probe.opening)
            channel.send(OpenChain(layout), buffers)
        layout, buffers = objects.encode(probe.request)
        channel.send(MakeSplit(layout, chain, False), buffers)
        while len(reading.values) == chain:
            if gives_up(time.monotonic() - start):
                raise TimeoutError("its first samples do not come")
            message = channel.receive(*kinds) if channel.readable(_POLL_S) else None
            if isinstance(message, SplitMade):
                arrived_at = time.monotonic()
                encoded = codec.read(channel, message.layout)
                reading.making_s += message.making_s
                reading.receiving_s += time.monotonic() - arrived_at
                value = objects.decode(encoded)
                shown = probe.view(value)
                reading.add(value, sketches.of(shown), message.failure)
                for batch in shown if type(shown) is list else [shown]:
                    if type(batch) is Uncollated:
                        reading.collate_failure = Failure(f"collate_fn raises {batch.error}.")
            elif isinstance(message, Failure):
                reading.add(None, None, message)
            elif isinstance(message, LoadFailed):
                return failed(probes, message.failure)
    return reading


def failed(probes: Sequence[Probe], failure: Failure) -> Reading:
    """A reading in which every probe has this failure."""
    reading = Reading()
    for _ in probes:
        reading.add(None, None, failure)
    return reading


class Comparison(NamedTuple):
    """The result of `compare`.

    `field` is the first that differs, if any does. `is_repeatable` is False if some field was seen
    to differ between our own readings.
    """

    field: Path | None
    is_repeatable: bool


def compare(ours: Reading, theirs: Reading, read_again: Callable[[], Reading]) -> Comparison:
    """Finds the first field in which a host's reading differs from ours, which is a fork's.

    A field that also differs between our own readings, as under the clock or os.urandom, does not
    count. To find those, it calls `read_again` for new readings while any difference is left.
    """
    differing, unstable = ours.differences(theirs), set[Path]()
    for _ in range(_READINGS - 1):
        if not differing:
            break
        again = read_again()
        unstable.update(ours.differences(again))
        differing = [path for path in differing if not sketches.is_among(path, unstable)]
    return Comparison(next(iter(differing), None), not unstable)
