"""The ranks of a service. Once it is ready, they go on without those that are lost."""

from __future__ import annotations

import logging
import subprocess
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from dsrun import logs
from dsrun.launch.command_lines import Start
from dsrun.launch.layout import LaunchPlan
from dsrun.launch.node.frames import Frame
from dsrun.launch.output import Output
from dsrun.launch.rank_group import RankFailure, RankGroup
from dsrun.net import messages
from dsrun.net.messages.launch import KillRank
from dsrun.process.signals import HEARTBEAT_S, STOP_RANKS, STOP_SIGNALS, SignalPipe, describe_exit

# Nobody waits for the last output of a rank that has missed this many heartbeats.
_QUIET_HEARTBEATS = 3
# A loss is reported this much later: by then it may have turned out to be the end of the service.
_HOLD_HEARTBEATS = 2
# An mpiexec that outlasts the start of a service by this much is taken to hang.
_MPIEXEC_HEARTBEATS = 2
# A host that is cut off must have ended its coordinator before another one is started.
_FENCE_S = 2.0


@dataclass(frozen=True)
class Loss:
    """Ranks that were lost together and have yet to be reported."""

    ranks: frozenset[int]
    failure: RankFailure
    heartbeat: int


@dataclass(frozen=True)
class LossRecords:
    """What the ranks' own log records say about losses."""

    warned_of: set[int] = field(default_factory=set)
    last_words: dict[int, str] = field(default_factory=dict)


class ServiceRanks(RankGroup):
    """After `mark_ready`, `failure` is the loss of the `leader`, or with none, of the last rank.

    Silence is counted in heartbeats that this process was awake for, so Ctrl-Z loses no rank.
    """

    def __init__(
        self, layout: LaunchPlan, output: Output, *, leader: int | None, reports: LossRecords
    ) -> None:
        super().__init__(layout, output)
        self._serving = False
        self._reports = reports
        self._leader = leader
        self._silence_s = layout.silence_s + _FENCE_S
        self._places: dict[int, Start] = {}
        self._heard: dict[int, int] = {}
        self._losses: list[Loss] = []
        self._heartbeat = self._ready_at = 0
        self._next_heartbeat = 0.0
        self._stopping = self._one_ended_well = False

    def _input_of(self, start: Start) -> int | None:
        return subprocess.PIPE if start.group else subprocess.DEVNULL

    @property
    def finished(self) -> bool:
        return self._leader in self._ended or len(self._ended) >= self.size or not self.running

    @property
    def worth_waiting_for(self) -> bool:
        quiet = self._silent_for(_QUIET_HEARTBEATS)
        return self._leader not in quiet and any(
            not (left := self._ranks_at(start) - self._ended) or left - quiet
            for start, _ in self._processes
        )

    def mark_ready(self) -> None:
        """The service is ready, so MPI's job can end."""
        self._serving, self._ready_at = True, self._heartbeat
        self.failure = next((loss.failure for loss in self._losses if self._is_fatal(loss)), None)
        self._notes.clear()
        for start, watched in self._processes:
            if start.is_mpiexec:
                watched.send_signal(STOP_RANKS)

    def pump(self, signals: SignalPipe, deadline: float | None) -> None:
        super().pump(signals, min(self._next_heartbeat, deadline or self._next_heartbeat))
        if time.monotonic() >= self._next_heartbeat:
            self._heartbeat += 1
            self._next_heartbeat = time.monotonic() + HEARTBEAT_S
            if self._serving:
                self._give_up_on_the_silent()
                self._report_losses()
                if self._heartbeat - self._ready_at > _MPIEXEC_HEARTBEATS:
                    self._end_mpiexec()

    def ask_to_stop(self) -> None:
        self._stopping = True
        super().ask_to_stop()
        if self._serving:
            self._end_mpiexec()

    def _end_mpiexec(self) -> None:
        for start, watched in self._processes:
            if start.is_mpiexec:
                watched.release()

    def _take(self, frame: Frame, start: Start) -> None:
        if frame.rank is None or frame.kind == "note":
            if not (start.is_mpiexec and self._serving):
                super()._take(frame, start)
            return
        if self._places.setdefault(frame.rank, start) is not start and self._serving:
            return  # From a lost host, whose rank's number has been given out again.
        self._places[frame.rank] = start
        if frame.kind == "heartbeat":
            self._heard[frame.rank] = self._heartbeat
        elif frame.kind == "report":
            self._take_report(frame.rank, frame.payload)
        elif frame.kind == "gone":
            code = int(frame.payload)
            message = f"the relay of {self.name(frame.rank)} {describe_exit(code)}"
            self._write_off({frame.rank}, RankFailure(min(code, -1), message))
        elif not (frame.kind == "exit" and frame.rank in self._ended):
            if frame.kind == "exit" and not int(frame.payload):
                self._note_clean_end(frame.rank)
            super()._take(frame, start)

    def _note_clean_end(self, rank: int) -> None:
        self._one_ended_well = True

    def _take_report(self, rank: int, piece: bytes) -> None:
        """Only ranks that can be steered have anything to report."""

    def _check_accounted_for(self, start: Start, returncode: int) -> None:
        if not self._serving:
            super()._check_accounted_for(start, returncode)
        if ranks := self._ranks_at(start) - self._ended:
            message = f"{self._names(ranks)} ended without a word: {self._start_name(start)} "
            self._write_off(
                ranks, RankFailure(-1, self._with_notes(message + describe_exit(returncode)))
            )
            self._notes.clear()

    def _fail(self, ranks: Collection[int], failure: RankFailure) -> None:
        # A joiner that was asked to leave is no reason for the others to.
        if self._leader is None and failure.returncode - 128 in STOP_SIGNALS:
            return
        self._losses.append(loss := Loss(frozenset(ranks), failure, self._heartbeat))
        if not self._serving or self._is_fatal(loss):
            super()._fail(ranks, failure)

    def _is_fatal(self, loss: Loss) -> bool:
        if self._leader is None:
            return self.finished and not self._one_ended_well
        return self._leader in loss.ranks

    def _write_off(self, ranks: set[int], failure: RankFailure) -> None:
        if ranks := ranks - self._ended:
            self._ended |= ranks
            for rank in ranks:
                self._output.flush(rank)
            self._fail(ranks, failure)

    def _give_up_on_the_silent(self) -> None:
        silent = self._silent_for(self._silence_s / HEARTBEAT_S)
        if not silent:
            return
        # A host's ranks send their heartbeats at different times, and still count as one loss.
        quiet = self._silent_for(self._silence_s / HEARTBEAT_S - 1)
        for start, watched in self._processes:
            here = self._ranks_at(start)
            if silent & here:
                how = f"gave no sign of life for {self._silence_s:g} s: cut off, or frozen"
                self._write_off(quiet & here, RankFailure(-1, f"{self._names(quiet & here)} {how}"))
                if here <= self._ended:
                    watched.release()
                for rank in quiet & here:  # Or it might wake up, and serve.
                    watched.write(messages.encode(KillRank(rank)) + b"\n")

    def _report_losses(self) -> None:
        while self._losses and self._heartbeat - self._losses[0].heartbeat >= _HOLD_HEARTBEATS:
            loss = self._losses.pop(0)
            if loss.ranks and not (self._stopping or self.finished):
                words = {
                    said for rank, said in self._reports.last_words.items() if rank in loss.ranks
                }
                logs.LOGGER.log(
                    logging.INFO if loss.ranks <= self._reports.warned_of else logging.WARNING,
                    "%s",
                    "\n".join([f"the other ranks go on, but {loss.failure.message}", *words]),
                    extra=logs.event("ranks_lost", ranks=sorted(loss.ranks)),
                )

    def _silent_for(self, heartbeats: float) -> set[int]:
        return {
            rank for rank, at in self._heard.items() if self._heartbeat - at > heartbeats
        } - self._ended

    def _ranks_at(self, start: Start) -> set[int]:
        """The ranks that ran on a host. --mpi-args can place them in any order."""
        return {rank for rank, place in self._places.items() if place is start}

    def _names(self, ranks: set[int]) -> str:
        *others, last = sorted(ranks)
        name = self.name(last)
        return f"ranks {', '.join(map(str, others))} and{name[4:]}" if others else name
