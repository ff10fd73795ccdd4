"""Endless streams that workers compute once, and that any number of trainers read by name."""

from __future__ import annotations

import dataclasses
import itertools

from dsrun.coordinator.registry import Clock
from dsrun.coordinator.sessions import Peer
from dsrun.coordinator.streams.epoch import Epoch
from dsrun.coordinator.streams.epochs import Epochs
from dsrun.coordinator.streams.rendezvous import Member, Run
from dsrun.errors import ConfigError, PipelineError, ServiceUnavailableError
from dsrun.net.messages import Handler
from dsrun.net.messages.trainers import Announce, OpenedEpoch, OpenSweep, StreamSpec

# The trials of a sweep often follow one another, so a stream outlives its last trainer.
IDLE_LIFETIME_S = 600.0


@dataclasses.dataclass
class _Sweep:
    """One named stream."""

    holder: Member  # A rank that never reads, for which the one epoch stays open.
    epoch: Epoch
    trainers: int = 0
    left_at: float = 0.0  # When the last trainer did.


class Sweeps:
    """Takes every announcement of a stream, and keeps those of sweeps for itself."""

    def __init__(self, epochs: Epochs, clock: Clock) -> None:
        self._epochs = epochs
        self._clock = clock
        self._sweeps: dict[str, _Sweep] = {}
        self._reader_numbers = itertools.count()

    def handlers(self) -> list[Handler]:
        return [Announce.handled_by(self._announce), OpenSweep.handled_by(self._open)]

    def _announce(self, peer: Peer, announcement: Announce) -> str:
        stream = announcement.stream
        name, is_sweep = stream.name, stream.is_sweep
        self.end_idle()
        if name and (self._epochs.has_job(stream.job) if is_sweep else name in self._sweeps):
            raise ConfigError(
                f"The job {name!r} is already read {'without' if is_sweep else 'with'} trainer_id. "
                "All of a job's trainers must use the cross-trainer cache, or none: pass "
                "trainer_id alike, or choose another job_name."
            )
        if not (is_sweep and name):
            return self._epochs.announce(peer, stream)
        sweep = self._matching(name, stream)
        sweep.trainers += 1
        peer.on_close(lambda: self._leave(sweep))
        return name

    def _matching(self, name: str, stream: StreamSpec) -> _Sweep:
        member = Member(stream)
        if name not in self._sweeps:
            run = member.run = Run([member], stream.seeds)
            self._sweeps[name] = _Sweep(member, self._epochs.begin(run, stream, 0))
        sweep = self._sweeps[name]
        running = sweep.holder.stream
        if stream.compress != running.compress:
            raise ConfigError(
                f"The job {name!r} runs {'with' if running.compress else 'without'} compression. "
                "Pass the same compression for all of its trainers, or choose another job_name."
            )
        if not member.matches(sweep.holder) or stream.shards != running.shards:
            raise PipelineError(
                f"The job {name!r} runs another pipeline, or has other options. Its trainers must "
                "all send the same one. Choose another job_name for this one."
            )
        return sweep

    def _leave(self, sweep: _Sweep) -> None:
        sweep.trainers -= 1
        sweep.left_at = self._clock()

    def end_idle(self) -> None:
        """One that has failed ends at once, so that its name is free for the mended pipeline."""
        for name, sweep in list(self._sweeps.items()):
            is_stale = sweep.epoch.failure or self._clock() - sweep.left_at >= IDLE_LIFETIME_S
            if is_stale and not sweep.trainers:
                del self._sweeps[name]
                sweep.holder.gone = True
                self._epochs.review(sweep.epoch.run)

    def _open(self, peer: Peer, opening: OpenSweep) -> OpenedEpoch:
        if opening.stream not in self._sweeps:
            raise ServiceUnavailableError(
                f"The job {opening.stream!r} has ended. Send the dataset again."
            )
        epoch, reader = self._sweeps[opening.stream].epoch, next(self._reader_numbers)
        peer.on_close(lambda: epoch.forget_reader(reader))
        return self._epochs.admit(peer, epoch, reader)
