"""Endless streams that workers compute once, and that any number of trainers read by name."""

from __future__ import annotations

import asyncio
import dataclasses
import itertools
from typing import Any

from dsrun.coordinator.sessions import Handler, Peer
from dsrun.coordinator.streams.epoch import Epoch
from dsrun.coordinator.streams.epochs import Answer, Epochs
from dsrun.coordinator.streams.rendezvous import Member, Run
from dsrun.errors import ConfigError, PipelineError, ServiceUnavailableError

# The trials of a sweep often follow one another, so a stream outlives its last trainer.
IDLE_LIFETIME_S = 600.0


@dataclasses.dataclass
class _Sweep:
    keeper: Member  # A rank that never reads, for which the one epoch stays open.
    epoch: Epoch
    compress: bool
    trainers: int = 0
    expiry: asyncio.TimerHandle | None = None


class Sweeps:
    def __init__(self, epochs: Epochs) -> None:
        self._epochs = epochs
        self._sweeps: dict[str, _Sweep] = {}
        self._reader_numbers = itertools.count()

    def handlers(self) -> dict[str, Handler]:
        return {"announce": self._announce, "open_sweep": self._open}

    async def _announce(
        self, peer: Peer, name: str | None, cached: bool, compress: bool, **fields: Any
    ) -> Answer:
        if name and (self._epochs.has_job(fields["job"]) if cached else name in self._sweeps):
            raise ConfigError(
                f"The job {name!r} is already read {'without' if cached else 'with'} trainer_id. "
                "All of a job's trainers must use the cross-trainer cache, or none: pass "
                "trainer_id alike, or choose another job_name."
            )
        if not (cached and name):
            return self._epochs.announce(peer, Member(**fields))
        sweep = self._matching(name, Member(**fields), compress)
        sweep.trainers += 1
        if sweep.expiry:
            sweep.expiry.cancel()
        peer.on_close(lambda: self._leave(name, sweep))
        return {"member": name}

    def _matching(self, name: str, member: Member, compress: bool) -> _Sweep:
        sweep = self._sweeps.get(name)
        if sweep is None:
            member.run = Run([member], member.seeds)
            sweep = _Sweep(member, self._epochs.begin(member.run, member, 0), compress)
            self._sweeps[name] = sweep
        if compress != sweep.compress:
            raise ConfigError(
                f"The job {name!r} runs {'with' if sweep.compress else 'without'} compression. "
                "Pass the same compression for all of its trainers, or choose another job_name."
            )
        if not member.matches(sweep.keeper) or member.shards != sweep.keeper.shards:
            raise PipelineError(
                f"The job {name!r} runs another pipeline, or has other options. Its trainers must "
                "all send the same one. Choose another job_name for this one."
            )
        return sweep

    def _leave(self, name: str, sweep: _Sweep) -> None:
        sweep.trainers -= 1
        if not sweep.trainers:
            loop = asyncio.get_running_loop()
            sweep.expiry = loop.call_later(IDLE_LIFETIME_S, self._end, name, sweep)

    def _end(self, name: str, sweep: _Sweep) -> None:
        if self._sweeps.get(name) is sweep:
            del self._sweeps[name]
            sweep.keeper.gone = True
            self._epochs.review(sweep.keeper.run)

    async def _open(self, peer: Peer, member: str, number: int | None, wait_s: float) -> Answer:
        if member not in self._sweeps:
            raise ServiceUnavailableError(f"The job {member!r} has ended. Send the dataset again.")
        return self._epochs.admit(peer, self._sweeps[member].epoch, next(self._reader_numbers))
