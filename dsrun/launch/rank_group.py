"""The running ranks of a job: their processes, their output and how they ended."""

from __future__ import annotations

import os
import select
import subprocess
import time
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from dsrun.launch.command_lines import Start
from dsrun.launch.hosts import remote
from dsrun.launch.layout import LaunchPlan
from dsrun.launch.mpi.listeners import keep_to_loopback
from dsrun.launch.node.frames import Decoder, Frame
from dsrun.launch.output import Output
from dsrun.logs import LOGGER
from dsrun.process.signals import STOP_RANKS, SignalPipe, describe_exit, exit_status
from dsrun.process.watched import WatchedProcess

_NOTES_KEPT = 30


@dataclass(frozen=True)
class RankFailure:
    """How a rank failed, as a return code and in words."""

    returncode: int
    message: str

    @property
    def status(self) -> int:
        return exit_status(self.returncode)


class RankGroup:
    """Starts the ranks. `failure` is the first one, not the cascade that follows it."""

    def __init__(self, layout: LaunchPlan, output: Output) -> None:
        self.failure: RankFailure | None = None
        self.size = layout.size
        self._hosts = {rank: site.report.name for site in layout.sites for rank in site.ranks}
        self._output = output
        self._started: set[int] = set()
        self._ended: set[int] = set()
        self._notes: deque[str] = deque(maxlen=_NOTES_KEPT)
        self._processes: list[tuple[Start, WatchedProcess]] = []
        self._pipes: dict[int, tuple[Start, Decoder]] = {}
        for start in layout.starts:
            self._launch(start, layout.environ, self._input_of(start))

    def _input_of(self, start: Start) -> int | None:
        return None if 0 in self._ranks_of(start) else subprocess.DEVNULL

    def _launch(self, start: Start, environ: Mapping[str, str], stdin: int | None) -> None:
        environ = {**environ, **start.variables}
        watched = WatchedProcess(
            start.argv,
            remote.only_for_mpi(environ) if start.is_discreet else environ,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # Ctrl-C must reach the launcher alone, which stops things in order.
            start_new_session=True,
        )
        self._processes.append((start, watched))
        self._pipes.update({pipe: (start, Decoder(start.rank)) for pipe in watched.pipes})

    @property
    def running(self) -> bool:
        """As of the last `pump`: once this is false, all output and failures have been seen."""
        return bool(self._processes)

    @property
    def finished(self) -> bool:
        """Whether the job is over, although some of its processes may still have to be ended."""
        return not self.running

    @property
    def worth_waiting_for(self) -> bool:
        return self.running

    @property
    def all_started(self) -> bool:
        return len(self._started) >= self.size

    def describe_start(self) -> str:
        message = f"only {len(self._started)} of {self.size} ranks started"
        late = {host: None for rank, host in self._hosts.items() if rank not in self._started}
        return self._with_notes(message + f"; the others are on {', '.join(late)}" * bool(late))

    def pump(self, signals: SignalPipe, deadline: float | None) -> None:
        """Wait until something happens, or until `deadline`, and take in what the ranks sent."""
        timeout_s = None if deadline is None else min(max(deadline - time.monotonic(), 0), 3600)
        self._read_ready([signals.fileno()], timeout_s)
        for start, watched in list(self._processes):
            if not watched.running:
                while watched.pipes & self._pipes.keys() and self._read_ready([], 0):
                    pass
                self._check_accounted_for(start, watched.process.returncode)
                self._processes.remove((start, watched))
                for pipe in watched.pipes:
                    self._pipes.pop(pipe, None)
                watched.close()

    def ask_to_stop(self) -> None:
        for _, watched in self._processes:
            # A signal would miss the ranks that mpiexec has yet to start.
            if self.all_started:
                watched.send_signal(STOP_RANKS)
            else:
                watched.release()

    def release(self) -> None:
        for _, watched in self._processes:
            watched.release()

    def _read_ready(self, others: list[int], timeout_s: float | None) -> bool:
        poll = select.poll()
        for descriptor in (*self._pipes, *others):
            poll.register(descriptor, select.POLLIN)
        events = poll.poll(None if timeout_s is None else timeout_s * 1000)
        ready = [descriptor for descriptor, _ in events if descriptor in self._pipes]
        for pipe in ready:
            data = os.read(pipe, 1 << 16)
            start, decoder = self._pipes[pipe]
            for frame in decoder.feed(data or b"\n"):
                self._take(frame, start)
            if not data:
                del self._pipes[pipe]
        return bool(ready)

    def _take(self, frame: Frame, start: Start) -> None:
        if frame.kind == "note" or frame.rank is None:
            note = frame.payload.decode(errors="replace").rstrip()
            LOGGER.debug("mpiexec: %s", note)
            if note.strip("-="):
                self._notes.append(note)
        elif frame.kind == "start":
            self._started.add(frame.rank)
            for other, watched in self._processes:
                if other.is_mpiexec and self.all_started and not self._hosts:
                    keep_to_loopback(watched.process.pid)
        elif frame.kind == "exit":
            self._ended.add(frame.rank)
            self._output.flush(frame.rank)
            if returncode := int(frame.payload):
                message = f"{self.name(frame.rank)} {describe_exit(returncode)}"
                self._fail([frame.rank], RankFailure(returncode, message))
        else:
            self._output.feed(frame.rank, frame.kind, frame.payload)

    def _check_accounted_for(self, start: Start, returncode: int) -> None:
        """A rank that ended without an exit frame has failed, whatever status mpiexec gives."""
        expected = set(self._ranks_of(start))
        for rank in expected:
            self._output.flush(rank)
        if self.failure is None and (returncode or not expected <= self._ended):
            message = f"{self._start_name(start)} {describe_exit(returncode)}"
            if not expected <= self._ended:
                message += " before every rank had finished"
            # Once ranks run, mpiexec's status can be theirs, as after MPI_Abort.
            status = returncode if returncode and self.all_started else 1
            self._fail((), RankFailure(status, self._with_notes(message)))

    def _fail(self, ranks: Collection[int], failure: RankFailure) -> None:
        self.failure = self.failure or failure

    def _start_name(self, start: Start) -> str:
        if start.group:
            return f"the session on {self._hosts.get(start.group[0], 'this host')}"
        return "mpiexec" if start.rank is None else self.name(start.rank)

    def _ranks_of(self, start: Start) -> range:
        if start.rank is not None:
            return range(start.rank, start.rank + 1)
        return start.group or range(self.size)

    def name(self, rank: int) -> str:
        return f"rank {rank} on {self._hosts[rank]}" if rank in self._hosts else f"rank {rank}"

    def _with_notes(self, message: str) -> str:
        return "\n".join([message + (":" if self._notes else ""), *self._notes])
