"""The saved state of a tf.data stream: JSON values that say whose it is and how far it has got.

An *ordered* stream gives its elements in a fixed order, so its place is a count of them. An
*unordered* stream's place is a *receipt*: the ids of the examples that were consumed, with a
checksum (*stamp*) of each file that was begun. An id counts positions at the *gates*, the filters
that divide the data among the workers.

Trainer ranks either each have a stream of their own, or *share* one, of which each rank gets a
part. Each rank saves its own state. A shared stream can be resumed by another number of ranks,
given the states of all former ones.
"""

from __future__ import annotations

import contextlib
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dsrun.client.states import check_envelope, listed
from dsrun.errors import ConfigError
from dsrun.net import ids, messages
from dsrun.net.messages.trainers import Receipt

VERSION = 2  # Version 1 lacks `draws` and `times`.
_WIDEST = 1024  # A sanity limit on `Layout.width`.
_KIND = "tf.data"
_ALL_STATES = "Give load_state_dict the list of all ranks' states, saved at the same step."


class Identity(Struct, frozen=True):
    """All that decides which examples there are, and who reads them."""

    pipeline: str  # This and `files` are digests.
    files: str
    shards: list[int]  # The indices in the pipeline's shard() calls.
    rank: int
    size: int
    is_shared: bool


class Layout(Struct, frozen=True):
    """What an id's positions mean, and how to plan the pipeline so that they mean that again."""

    gates: str  # Where the gates are. It is empty for an ordered stream, which has none.
    width: int  # How many numbers an id has. Each step that expands elements adds one.
    order: str  # A digest of the settings that decide the order of those positions.
    workers: int  # This and the next two are the settings that the pipeline was planned with.
    optimize: bool
    is_shared: bool

    def has_positions_of(self, other: Layout) -> bool:
        return (self.gates, self.width, self.order) == (other.gates, other.width, other.order)


class State(Struct, frozen=True, kw_only=True):
    """One rank's place in a stream. Its fields are the keys of the saved form."""

    identity: Identity
    layout: Layout
    seeds: list[tuple[int, int, int, int]]  # One entry for each shuffle.
    epoch: int = 0
    taken: int = 0  # How many of the epoch's elements this rank has consumed.
    # If the epoch was begun by other sets of ranks: for each set, what each of its ranks took.
    earlier: list[list[int]] = []
    receipt: Receipt = msgspec.field(default_factory=Receipt)
    has_ended: bool = False  # The epoch has been read to its end.
    # For an ordered stream: an epoch's number, and then how often each shuffle had been started
    # when that epoch began.
    draws: list[int] = []
    times: str = ""  # A digest of when the files were last changed.

    @property
    def before(self) -> int:
        """How many of the epoch's elements former sets of ranks have taken."""
        return sum(map(sum, self.earlier))

    @property
    def is_under_way(self) -> bool:
        return bool(self.taken or self.earlier or self.receipt.ids) and not self.has_ended

    @property
    def epoch_to_read(self) -> int:
        """The epoch that a stream which starts from this state reads first."""
        return self.epoch + 1 if self.has_ended else self.epoch

    def at_start_of(self, epoch: int) -> State:
        return replace(self, epoch=epoch, taken=0, earlier=[], receipt=Receipt(), has_ended=False)


def dump(state: State) -> dict[str, Any]:
    """The state as JSON values, with its version and a checksum."""
    fields = {"version": VERSION, "kind": _KIND, **messages.parse(messages.encode(state))}
    return {**fields, "checksum": _checksum(fields)}


def stand_in(why: str) -> dict[str, Any]:
    """Makes what is saved in place of a state where there is none, and the save must not fail."""
    return {"version": VERSION, "kind": _KIND, "missing": why}


def why_missing(saved: Any) -> str | None:
    """The reason that a stand-in among the saved states gives, or None if there is none."""
    found = [each.get("missing") for each in listed(saved) if isinstance(each, Mapping)]
    return next(filter(None, found), None)


def _checksum(fields: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True, default=repr).encode())


def _parse(saved: Any) -> State:
    """The State that `dump` has written. Raises ConfigError if it is damaged or foreign."""
    check_envelope(saved, "kind", VERSION, "the state of a tf.data stream")
    fields = dict(saved)
    if fields.pop("checksum", None) != _checksum(fields):
        raise ConfigError(
            "This state is damaged: it does not match its checksum. Pass all that state_dict() "
            "returned, unchanged, or resume from an earlier checkpoint."
        )
    with contextlib.suppress(messages.ProtocolError, ValueError, zlib.error):
        state = messages.convert(fields, State)
        counts = [state.epoch, state.taken, *(n for some in state.earlier for n in some)]
        is_placed = 0 <= state.identity.rank < state.identity.size
        # The counts of the shuffles must be those of this epoch or the one before.
        is_placed &= not state.draws or 0 <= state.epoch - state.draws[0] <= 1
        if is_placed and min(counts) >= 0 and 0 <= state.layout.width <= _WIDEST:
            ids.IdSet.decode(state.layout.width or 1, state.receipt.ids)  # Raises if it is damaged.
            return state
    raise ConfigError(
        "This state is damaged: it has values that no stream saves. Pass what state_dict() "
        "returned, unchanged, or resume from an earlier checkpoint."
    )


def load(saved: Any, own: Identity, *, lockstep: bool) -> State:
    """The state from which this rank goes on, given its own or a list of all former ranks' states.

    `own` is this stream's identity. `lockstep` says that all ranks must take the same number of
    elements. Raises ConfigError if the states don't fit this stream.
    """
    states = sorted(map(_parse, listed(saved)), key=lambda state: state.identity.rank)
    for state in states:
        _check_data(state.identity, own)
    former = states[0].identity
    # There is exactly one state for each former rank.
    is_whole = [(s.identity.rank, s.identity.size) for s in states] == [
        (rank, len(states)) for rank in range(len(states))
    ]
    if len(states) > 1 and not is_whole:
        ranks = [state.identity.rank for state in states]
        raise ConfigError(f"These states are of ranks {ranks} of {former.size}. {_ALL_STATES}")
    if not former.is_shared and former.size > 1:
        state = _of_own_stream(states, own)
    elif is_whole:
        state = _of_all(states, own, lockstep)
    elif (former.rank, former.size, True) == (own.rank, own.size, own.is_shared):
        state = states[0]  # The same rank of the same shared stream needs only its own state.
    else:
        raise ConfigError(
            f"This is the state of rank {former.rank} of {former.size} that shared a stream, and "
            f"here is rank {own.rank} of {own.size}. {_ALL_STATES}"
        )
    if state.identity.shards != own.shards:
        raise ConfigError(
            f"This state was saved with shard index {state.identity.shards}, and here it is "
            f"{own.shards}. Give each rank its own state."
        )
    return replace(state, identity=own)


def _check_data(saved: Identity, own: Identity) -> None:
    """Raise unless a state was saved with this pipeline and these files."""
    if saved.pipeline != own.pipeline:
        raise ConfigError(
            "This state is from another pipeline, or one with other data or file names, so "
            "resuming would skip some examples and repeat others. Build the pipeline as it was, on "
            "the same release of TensorFlow, or start without the state."
        )
    if saved.files != own.files:
        raise ConfigError(
            "This pipeline's files have changed since this state was saved, so resuming would skip "
            "some examples and repeat others. Restore the files, or start without the state."
        )


def _of_own_stream(states: Sequence[State], own: Identity) -> State:
    """This rank's state among those of ranks that each had a stream of their own."""
    size = states[0].identity.size
    if (own.is_shared and own.size > 1) or (len(states) > 1 and size != own.size):
        raise ConfigError(
            f"Each of the {size} ranks that saved this had a stream of its own, which other ranks "
            "can't take over. Resume with as many ranks, and without reuse_dataset=True."
        )
    return states[own.rank if len(states) > 1 else 0]


def _of_all(states: Sequence[State], own: Identity, lockstep: bool) -> State:
    """Merge the states of all ranks that shared a stream into the one that this rank starts from.

    With as many ranks as before, each keeps its own count, unless they are in `lockstep` and their
    counts differ. Otherwise the counts go into `earlier`, and the new ranks divide what is left.
    """
    epoch = min(state.epoch_to_read for state in states)
    if any(state.epoch > epoch for state in states):
        epochs = [state.epoch for state in states]
        raise ConfigError(f"These states are from epochs {epochs}. {_ALL_STATES}")
    within = [state for state in states if state.epoch == epoch]
    if not within:  # All ranks had finished the epoch before.
        return states[0].at_start_of(epoch)
    begun = [state for state in within if state.taken] or within
    first = begun[0]
    if any(
        (s.seeds, s.layout, s.earlier) != (first.seeds, first.layout, first.earlier) for s in begun
    ):
        raise ConfigError(f"These states are from different runs. {_ALL_STATES}")
    counts = [state.taken if state.epoch == epoch else 0 for state in states]
    done, stamps = ids.united(first.layout.width or 1, [state.receipt for state in within])
    state = replace(first, receipt=Receipt(done.encode(), stamps), has_ended=False)
    rank, size = (own.rank, own.size) if own.is_shared else (0, 1)
    if size == len(states) and not (lockstep and len(set(counts)) > 1):
        return replace(state, taken=counts[rank])
    return replace(state, taken=0, earlier=[*first.earlier, *([counts] if any(counts) else [])])
