"""Times each training loop around its loader, in each process of a command under `dsrun advise`.

For some seconds the loop is *watched*: the time inside `next` counts as waiting, and the rest as
its step. But that rest is less than a step where steps run asynchronously, as on a GPU. So then
comes a *trial*: the loop is held until batches have piled up, and is timed while it takes those.
That gives the time of a step that is *fed*, which never waits for data.

The `SESSION` decides when. All loops are watched from the end of the first step, and then the one
that has waited most has its trial. Last, each loader is *examined*: is the service able to load it?
The reports are files in a folder that the `dsrun advise` process reads.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import os
import resource
import shutil
import statistics
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from dsrun.config.offload_options import WATCH_FOLDER_VARIABLE, WATCH_SECONDS_VARIABLE
from dsrun.frameworks.watching import costs
from dsrun.net.messages import Message, advice
from dsrun.net.messages.advice import LoopTimes, Trainer
from dsrun.process import threads

_FED_SHARE = 0.03  # A loop that loses no more of its time to its loader needs no trial.
# The least and the most batches to read ahead for a trial. Lack of memory or time may allow fewer.
_FEWEST_TRIED, _MOST_TRIED = 16, 48
_MOST_TRIALS = 3
_LONGEST_PAUSE_S = 3.0
_SIZED_EVERY = 16  # One batch in so many has its size measured.
_REPORT_S = 0.5
# After the watch, the session waits at least so long for the trial.
_LEAST_PATIENCE_S = 15.0
_CGROUP = Path("/sys/fs/cgroup")


class Loop:
    """Times all passes over one loader, into `times`. Each framework has a subclass."""

    prefetched = 0  # How many batches the loader makes ahead by itself.

    def __init__(self, times: LoopTimes) -> None:
        # `is_tried` says that the loop needs no further trial. It is warmed up once its first step
        # is over, and is at the start until it has a pass's first batch.
        self.times, self.is_tried = times, False
        self._is_warmed_up = self._is_at_start = False
        self._entered_at = 0.0
        # When the current step began: the time, the wait for all loaders so far, the thread's wait
        # for a core so far, and that thread. It is None outside of a step.
        self._step_start: tuple[float, float, float, int] | None = None
        self._sizes: list[tuple[int, int]] = []  # Of some batches: their bytes and their arrays.
        self._trial_times_s: list[float] = []
        self._trial_steps = 0  # How many steps the current trial is to have, or 0 outside of one.
        self._trials = 0
        SESSION.add(self)

    def may_read_ahead(self) -> bool:
        """Whether taking batches early leaves them as they are."""
        return False

    def await_device(self) -> None:
        """Waits until the accelerator has done what the steps so far have asked of it."""

    def arrays_of(self, batch: Any) -> list[int]:
        """The size in bytes of each array in a batch."""
        raise NotImplementedError

    def examine(self) -> None:
        """Begins to find out whether the service can load it. The loop goes on meanwhile."""
        raise NotImplementedError

    def begin_pass(self, took_s: float = 0.0) -> None:
        """Notes that a pass over the loader begins, whose iterator `took_s` to start."""
        self._step_start, self._is_at_start = None, True
        self._note_wait(took_s)

    def next(self, pull: Callable[[], Any], ahead: collections.deque[Any]) -> Any:
        """Returns the loop's next batch, and times the wait for it.

        `pull` takes a batch from the loader. `ahead` belongs to the iterator, and holds what a
        trial has taken from it early.
        """
        self.enter(pull, ahead)
        try:
            if not ahead:
                batch = pull()
            elif isinstance(batch := ahead.popleft(), _Raised):
                raise batch.error
        except BaseException:
            self.leave(has_batch=False)
            raise
        if SESSION.is_watching and self.times.batches % _SIZED_EVERY == 0:
            self.note_size(self.arrays_of(batch))
        self.leave()
        return batch

    def enter(self, pull: Callable[[], Any] | None = None, ahead: Any = None) -> None:
        """Notes that the loop asks for a batch, which ends a step. A trial may begin here.

        `pull` and `ahead` are as in `next`. Without them, a trial can't take batches early.
        """
        if self._trial_steps:
            self.await_device()
        self._note_step()
        # No trial begins during another, or while batches from the last one are left.
        if SESSION.is_turn_of(self) and not (self._trial_steps or ahead):
            self._begin_trial(pull, ahead)
        self._entered_at = time.perf_counter()

    def leave(self, has_batch: bool = True) -> None:
        """Notes that the loop has its batch and begins a step, or else that its pass has ended."""
        now = time.perf_counter()
        self._note_wait(now - self._entered_at)
        self._is_at_start = False
        if has_batch:
            if self._is_warmed_up and SESSION.is_watching:
                self.times.batches += 1
            self._step_start = now, SESSION.waited_s, costs.queued_s(), threading.get_native_id()
        else:
            self._step_start = None
            if self._trial_steps:
                self._end_trial()

    def note_size(self, arrays: list[int]) -> None:
        """Adds a batch, given as its arrays' sizes, to the mean size of recent batches."""
        self._sizes = [*self._sizes[-_MOST_TRIED:], (sum(arrays), len(arrays))]
        self.times.batch_bytes = statistics.fmean(size for size, _ in self._sizes)

    def _note_wait(self, waited_s: float) -> None:
        """Counts time that the loop has waited for its loader."""
        SESSION.waited_s += waited_s
        if self._is_warmed_up and SESSION.is_watching:
            self.times.waiting_s += waited_s
            if self._is_at_start:
                self.times.starting_s += waited_s

    def _note_step(self) -> None:
        """Counts the step that has just ended, other than the first, which may compile a model."""
        if not self._step_start:
            return
        started_at, waited_s, queued_s, thread = self._step_start
        # A step may read other loaders, as for validation. The wait for those is not the step's own
        # time.
        in_other_loaders_s = SESSION.waited_s - waited_s
        step_s = time.perf_counter() - started_at - in_other_loaders_s
        is_same_thread = thread == threading.get_native_id()
        queued_s = costs.queued_s() - queued_s if is_same_thread else 0.0
        if self._is_warmed_up and SESSION.is_watching:
            self.times.steps += 1
            self.times.stepping_s += step_s
            self.times.queued_s += queued_s
        self._is_warmed_up = True
        SESSION.note_step()
        if self._trial_steps:
            self._trial_times_s.append(step_s - queued_s)
            if len(self._trial_times_s) >= self._trial_steps:
                self._end_trial()

    def _begin_trial(self, pull: Callable[[], Any] | None, ahead: Any) -> None:
        """Holds the loop while batches pile up, in `ahead` and in the loader's own queue.

        A loop that hardly waits for its loader gets no trial.
        """
        times = self.times
        if times.lost_s <= _FED_SHARE * (times.waiting_s + times.stepping_s):
            self.is_tried = True
            return
        batch_s = (times.waiting_s + times.stepping_s) / max(times.batches, 1)
        if pull and self.may_read_ahead():
            # It reads about a quarter of the watch's worth of batches, as far as they fit in
            # memory.
            wanted = min(max(SESSION.seconds / 4 / batch_s, _FEWEST_TRIED), self._most_ahead())
            deadline = time.monotonic() + max(SESSION.seconds / 2, 2 * _LONGEST_PAUSE_S)
            try:
                while len(ahead) < int(wanted) and time.monotonic() < deadline:
                    ahead.append(pull())
            except Exception as error:
                ahead.append(_Raised(error))
        # This lets the loader fill its own queue, so that its workers are idle when the trial
        # begins.
        time.sleep(min(self.prefetched * batch_s, _LONGEST_PAUSE_S))
        self._trial_times_s, self._trials = [], self._trials + 1
        self._trial_steps = len(ahead or ()) or max(self.prefetched, 2)

    def _most_ahead(self) -> float:
        """How many batches may be held for a trial, in a quarter of what is free.

        That goes for memory, for /dev/shm and for the limit on file descriptors, since each array
        from one of torch's workers takes shared memory and a descriptor.
        """
        size, arrays = max(self._sizes, default=(1, 1))
        free = psutil.virtual_memory().available
        with contextlib.suppress(OSError):
            free = min(free, shutil.disk_usage("/dev/shm").free)
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return min(_MOST_TRIED, free / 4 / max(size, 1), descriptors / 4 / max(arrays, 1))

    def _end_trial(self) -> None:
        """Records the trial's mean step. A trial that a pass's end has cut short is repeated.

        Only its second half counts, since a device's queue fills in the first. A loop has at most
        `_MOST_TRIALS` trials, and if all are cut short, the longest mean step among them is kept.
        """
        times_s = self._trial_times_s
        is_whole = len(times_s) >= min(self._trial_steps, _FEWEST_TRIED // 2)
        if times_s:
            step_s = statistics.fmean(times_s[len(times_s) // 2 :])
            self.times.fed_step_s = step_s if is_whole else max(step_s, self.times.fed_step_s)
        self.is_tried, self._trial_steps = is_whole or self._trials >= _MOST_TRIALS, 0


class _Raised(NamedTuple):
    """An error from reading ahead, which is raised when the loop gets to that batch."""

    error: Exception


class Session:
    """One process's progress through the watch, the trial and the examination.

    `seconds` is the length of the watch, and `folder` is where the reports go. The *launcher* is
    the `dsrun advise` process, which reads them.
    """

    def __init__(self) -> None:
        self.folder = Path(os.environ.get(WATCH_FOLDER_VARIABLE, os.devnull))
        self.seconds = float(os.environ.get(WATCH_SECONDS_VARIABLE, 0))
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """Starts afresh. A forked child does so too, since it reports for itself."""
        self.is_watching = False
        self.waited_s = 0.0  # For all loaders together.
        self.before_exit: list[Callable[[], object]] = []
        self._loops: list[Loop] = []
        self._report = Trainer([])
        self._began: _Usage | None = None  # As it was when the watch began.
        self._reporters: dict[str, Callable[[], Message]] = {}

    def add(self, loop: Loop) -> None:
        self._loops.append(loop)
        self._report.loops.append(loop.times)
        self.keep_reporting("trainer", self._current_report)

    def keep_reporting(self, name: str, report: Callable[[], Message]) -> None:
        """Has the result of `report` written under this name regularly, and at the exit."""
        if not self._reporters:
            threads.start("reports", self._keep_writing, lambda _: None)
            atexit.register(self._at_exit, os.getpid())
        self._reporters[name] = report

    def claim(self, key: str) -> bool:
        """Takes a piece of work for this process. Returns False if another rank has taken it."""
        with contextlib.suppress(OSError):
            (self.folder / f"{key}{advice.CLAIM}").touch(exist_ok=False)
            return True
        return False

    def write(self, name: str, report: Message) -> None:
        with contextlib.suppress(OSError):  # The launcher has gone.
            advice.write(self.folder / f"{os.getpid()}-{name}", report)

    def write_all(self) -> None:
        for name, report in list(self._reporters.items()):
            self.write(name, report())

    def note_step(self) -> None:
        """Called after each step of any loop. It begins the watch, and ends it when time is up."""
        if not self._began:
            self._began, self.is_watching = _Usage(), True
        elif self.is_watching and time.monotonic() > self._began.at + self.seconds:
            self._current_report()
            self.is_watching = False

    def is_turn_of(self, loop: Loop) -> bool:
        """Whether `loop` is to have its trial now, as the one that has waited most.

        Once that trial is over or overdue, this finishes the session.
        """
        if self.is_watching or not self._began or self._report.is_done:
            return False
        chosen = max(self._loops, key=lambda each: each.times.lost_s)
        patience_s = max(self.seconds / 2, _LEAST_PATIENCE_S)
        if chosen is loop:
            # The chosen loop is evidently still running, so it gets longer to finish its trial.
            patience_s *= 2
        if chosen.is_tried or time.monotonic() > self._began.at + self.seconds + patience_s:
            self._finish()
        return chosen is loop and not self._report.is_done

    def _finish(self) -> None:
        """Starts the examinations, and reports that the measuring is done.

        The launcher then interrupts the program, so the traceback of that is hidden.
        """
        for loop in self._loops:
            if loop.times.steps:
                with contextlib.suppress(OSError, RuntimeError):  # Python may refuse at its exit.
                    loop.examine()
        self._report.is_done = True
        show = sys.excepthook

        def show_unless_stopped(kind: type[BaseException], *error: Any) -> None:
            if kind is not KeyboardInterrupt:
                show(kind, *error)

        sys.excepthook = show_unless_stopped

    def _current_report(self) -> Trainer:
        """The report on this process's loops, brought up to date if the watch is still on."""
        if self._began and self.is_watching:
            self._began.describe_since(self._report)
        return self._report

    def _keep_writing(self) -> None:
        while True:
            time.sleep(_REPORT_S)
            self.write_all()

    def _at_exit(self, pid: int) -> None:
        """Writes the last reports. A program that ends early is judged by what has been seen."""
        if pid == os.getpid():
            if self._loops and not self._report.is_done:
                self._current_report()
                self.is_watching = False
                self._finish()
            for action in self.before_exit:
                action()
            self.write_all()


class _Usage:
    """A reading of this process's cores: their number, their idle time, and its own use of them."""

    def __init__(self) -> None:
        cores, each = os.sched_getaffinity(0), psutil.cpu_times(percpu=True)
        self.at, self.cores, self.own_s = time.monotonic(), float(len(cores)), time.process_time()
        self.idle_s = sum(one.idle + one.iowait for n, one in enumerate(each) if n in cores)
        with contextlib.suppress(OSError, ValueError):  # A container may have a quota.
            quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
            used_s = int((_CGROUP / "cpu.stat").read_text().split()[1]) / 1e6
            if quota / period < self.cores:
                # Idle time is then the unused quota. Its origin is arbitrary, as only differences
                # are used.
                self.cores, self.idle_s = quota / period, quota / period * self.at - used_s

    def describe_since(self, report: Trainer) -> None:
        """Enters in `report` how the cores were used between this reading and now."""
        now = _Usage()
        report.watched_s, report.cores = now.at - self.at, now.cores
        report.idle_cores = (now.idle_s - self.idle_s) / report.watched_s
        report.own_cpu_s = now.own_s - self.own_s


SESSION = Session()
