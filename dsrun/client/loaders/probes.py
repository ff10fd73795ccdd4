"""Probes: small requests to runners that are then thrown away, and the comparison of their answers.

They show whether a host makes the same samples as a fork of the trainer. Answers are compared as
sketches, which are small stand-ins for them.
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

# The exit statuses of probes that were stopped.
TAKES_FROM_ITS_SOURCE, WRITES_SHARED_MEMORY = 86, int(signal.SIGSEGV)

_POLL_S = 0.1
# A field that is one of two values by chance stays the same in all of these once in 512 times.
_READINGS = 9


def _batch_itself(value: Any) -> Any:
    return value


class Probe(NamedTuple):
    """One request, and a `view` that picks from its answer what is to be compared.

    A request of a stream needs the `opening` that says where the stream starts. One that
    `is_of_split` repeats a split that has been made, and is compared with that very one.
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
    collate_failure: Failure | None = None
    making_s: float = 0.0
    receiving_s: float = 0.0

    def add(self, value: Any, sketch: Any, failure: Failure | None = None) -> None:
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
    """The first field that differs, if any does, and whether some never repeat."""

    field: Path | None
    is_repeatable: bool


def compare(ours: Reading, theirs: Reading, read_again: Callable[[], Reading]) -> Comparison:
    """Finds the first field in which a host's reading differs from ours.

    A field that also differs between our own readings, as under the clock or os.urandom, does not
    count.
    """
    differing, unstable = ours.differences(theirs), set[Path]()
    for _ in range(_READINGS - 1):
        if not differing:
            break
        again = read_again()
        unstable.update(ours.differences(again))
        differing = [path for path in differing if not sketches.is_among(path, unstable)]
    return Comparison(next(iter(differing), None), not unstable)
