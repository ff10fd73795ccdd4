"""Gets every split that was asked for from some runner, whichever of them fail.

All of a loader's state is here in the trainer, so no fault of the service can lose any of it.
"""

from __future__ import annotations

import collections
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from dsrun.client.connection import WorkerList
from dsrun.client.loaders import choice
from dsrun.client.loaders.handovers import Handovers
from dsrun.client.loaders.splits import Death, Pin, Runner, Split, Transport
from dsrun.config.placement import Placement
from dsrun.errors import PipelineError, ServiceUnavailableError
from dsrun.net.blobs import Blobs
from dsrun.net.messages.status import WorkerInfo
from dsrun.process.signals import describe_exit

log = logging.getLogger("dsrun")

TICK_S = 0.1
_PAUSE_S = 1.0  # A longer gap between two ticks means that the trainer itself was held up.
_RETRY_S = 0.15
_REST_S = 1.0
_SETUP_CRASHES = 3


class Scheduler:
    """A state machine with no threads or sockets. Transports and `tick` drive it.

    A late split is also asked of another runner. A runner that makes no progress for half of the
    timeout is replaced once its split is done elsewhere. If no other runner can do that split, a
    backup is started beside the stuck runner, and the one that finishes first stays.
    """

    def __init__(
        self,
        place: Placement,
        timeout_s: float,
        connect: Callable[[Scheduler, Runner], Transport],
        clock: Callable[[], float] = time.monotonic,
        most_workers: int | None = None,
    ) -> None:
        self.changed = threading.Condition()
        self.failure: Exception | None = None
        self.is_stopping = self.has_loaded = False
        self.released: collections.deque[Pin] = collections.deque()  # For all runners to hear of.
        self._most_workers = most_workers
        self.chosen: dict[str, WorkerInfo] = {}  # The workers that this rank uses, by incarnation.
        self._place, self._timeout_s, self._connect, self._clock = place, timeout_s, connect, clock
        self._runners: WorkerList[str, Runner] = WorkerList()  # The latest on each worker.
        self._waiting: dict[int, Split] = {}
        self._ticked_at: float | None = None
        self._reached_at = clock()
        self._handovers = Handovers(self._close)
        self._waited_at = -math.inf

    def submit(self, split: Split) -> None:
        with self.changed:
            self._waiting[split.number] = split
            self._dispatch()

    def note_waiting(self) -> None:
        """The trainer is waiting for one of these splits."""
        self._waited_at = self._clock()

    def check(self) -> None:
        """Raise where waiting has become pointless."""
        if self.failure:
            raise self.failure
        causes = [runner.unreached for runner in self._runners.connections() if runner.unreached]
        if causes and self._clock() - self._reached_at > self._timeout_s + 2:
            raise ServiceUnavailableError(
                f"The service is up, but no worker takes this loader: {'; '.join(causes)}. Check "
                "that this host can reach the workers' ports, and see the service's log."
            )

    def whereabouts(self, split: Split) -> str:
        with self.changed:
            places = dict.fromkeys(runner.where for runner in self._all() if split in runner.owed)
        return " and ".join(places) or "no worker yet"

    def on_started(self, runner: Runner, returncode: int | None) -> None:
        """`returncode` is that of the previous runner, if that died and its worker didn't."""
        with self.changed:
            previous, runner.previous = runner.previous, None
            runner.is_started, runner.unreached = True, None
            if previous is None or returncode is None:
                return
            if previous.death:
                split, death = previous.death
                death.returncode, split.rests_until = returncode, 0.0
                split.fail_if_deadly()
            runner.setup_crashes += 1
            if runner.setup_crashes > _SETUP_CRASHES:
                self.fail(
                    PipelineError(
                        f"Setting up the loader kills its process on {runner.where} each time: it "
                        f"{describe_exit(returncode, hint=True)}. See the service's log."
                    )
                )
            self.changed.notify_all()

    def on_ready(self, runner: Runner) -> None:
        with self.changed:
            runner.is_ready, runner.setup_crashes = not runner.is_closed, 0
            runner.progress_at, self.has_loaded = self._clock(), True
            self._dispatch()
            self.changed.notify_all()

    def on_delivered(self, blobs: Blobs) -> None:
        with self.changed:
            blobs.is_at_risk = False
            self.changed.notify_all()

    def on_progress(self, runner: Runner, position: int | None) -> None:
        """`position` is given where the runner announces every one."""
        with self.changed:
            runner.position, runner.progress_at = position, self._clock()

    def on_answer(
        self,
        runner: Runner,
        value: Any = None,
        error: Callable[[Split], Exception] | None = None,
        took_s: float | None = None,
    ) -> None:
        """The runner has made its first split, or has failed to."""
        with self.changed:
            if runner.is_closed:
                return
            split = runner.owed.popleft()
            runner.since = runner.progress_at = self._clock()
            runner.position = None
            if took_s is not None and split.is_typical:
                runner.times_s.append(took_s)
            if not split.where:
                split.where, split.worker = runner.where, runner.worker.rank
            split.finish(value, error(split) if error else None)
            self._settle_race(runner, split)
            self._dispatch()
            self.changed.notify_all()

    def _settle_race(self, winner: Runner, split: Split) -> None:
        incarnation = winner.worker.incarnation
        first = self._runners.by_key[incarnation]
        if first.backup is winner:
            first.backup, self._runners.by_key[incarnation] = None, winner
            self._replace(first)
            if split.pin:
                winner.take(split.pin)
        elif backup := winner.backup:
            winner.backup = None
            self._close(backup)

    def on_lost(self, runner: Runner, cause: str) -> None:
        with self.changed:
            if runner.is_closed:
                return
            if not runner.is_started:
                runner.unreached = f"{runner.where}: {cause.rstrip('.')}"
            if runner.owed:
                first = runner.owed[0]
                first.is_suspect = True
                if runner.position is not None:
                    runner.death = first, Death(runner.position, runner.where)
                    first.deaths.append(runner.death[1])
                    first.rests_until = self._clock() + _REST_S
                    first.fail_if_deadly()
            if any(not (split.is_done or split.is_warm_up) for split in runner.owed):
                log.warning("Lost the loader on %s: %s. Asking again.", runner.where, cause)
            self._close(runner)
            self._dispatch()
            self.changed.notify_all()

    def _close(self, runner: Runner) -> None:
        """What it owes goes back in the queue, unless another runner has been asked as well."""
        if backup := runner.backup:
            runner.backup = None
            self._close(backup)
        if not runner.is_closed:
            owed = [split for split in runner.owed if not (split.is_done or split.is_warm_up)]
            runner.owed.clear()
            runner.close(self._clock())
            asked = {split for other in self._all() for split in other.owed}
            self._waiting.update({split.number: split for split in owed if split not in asked})

    def fail(self, error: Exception) -> None:
        with self.changed:
            self.failure, self.is_stopping = self.failure or error, True
            self.changed.notify_all()

    def close(self) -> None:
        with self.changed:
            for runner in self._runners.connections():
                self._close(runner)

    def tick(self, workers: Sequence[WorkerInfo]) -> None:
        """Call it every TICK_S, with the workers that are up, restarting or leaving."""
        with self.changed:
            now, before = self._clock(), self._ticked_at
            self._ticked_at = now
            self._follow(workers, now)
            released = [self.released.popleft() for _ in range(len(self.released))]
            for runner in self._runners.connections():
                if before is None:
                    runner.is_awaited = True
                elif now - before > _PAUSE_S:
                    runner.progress_at = now
                for pin in [pin for pin in runner.pins if pin.is_released]:
                    runner.pins.remove(pin)
                    runner.transport.release(pin)
            for pin, runner in itertools.product(released, self._all()):
                runner.transport.release(pin)
            self._unstick(now)
            is_starved = now - self._waited_at < _PAUSE_S
            self._handovers.tick(
                list(self._runners.connections()), self._chosen(), now, is_starved=is_starved
            )
            self._dispatch()

    def _follow(self, workers: Sequence[WorkerInfo], now: float) -> None:
        up = {worker.rank: worker for worker in workers if worker.state == "up"}
        leaving = {worker.incarnation: worker for worker in workers if worker.state == "leaving"}
        known = [worker.rank for worker in workers if worker.incarnation not in leaving]
        # Others stand in for a worker that gives no runner, and it is asked again meanwhile.
        failing = {
            worker.incarnation: worker
            for worker in up.values()
            if (runner := self._runners.by_key.get(worker.incarnation)) and runner.unreached
        }
        able = {rank for rank, worker in up.items() if worker.incarnation not in failing}
        ranks = choice.workers_for(self._place.rank, self._place.size, known, able)
        self.chosen = {up[rank].incarnation: up[rank] for rank in ranks[: self._most_workers]}
        busy = {
            worker.incarnation: worker
            for worker in [*up.values(), *leaving.values()]
            if (runner := self._runners.by_key.get(worker.incarnation))
            and not runner.is_closed
            and (runner.owed or runner.pins)
        }
        self._runners.follow(
            self.chosen | failing | busy,
            lambda _, worker: self._start(worker, None),
            lambda runner: self.on_lost(runner, "the service says that it is down"),
        )
        for key, runner in list(self._runners.by_key.items()):
            runner.is_leaving = key in leaving
            if runner.is_closed and now - runner.since > _retry_after_s(runner):
                self._runners.by_key[key] = self._start(runner.worker, runner)
        runners = self._runners.connections()
        if any(r.is_started and not r.is_closed for r in runners) or not any(
            runner.unreached for runner in runners
        ):
            self._reached_at = now

    def _start(self, worker: WorkerInfo, previous: Runner | None) -> Runner:
        runner = Runner(worker, previous, self._clock())
        runner.transport = self._connect(self, runner)
        return runner

    def _all(self) -> list[Runner]:
        firsts = self._runners.by_key.values()
        return [*firsts, *(runner.backup for runner in firsts if runner.backup)]

    def _unstick(self, now: float) -> None:
        runners = list(self._runners.connections())
        limit_s = choice.stuck_after_s(runners, self._timeout_s)
        stuck = [runner for runner in runners if now - runner.progress_at > limit_s]
        for runner in stuck:
            runner.is_awaited = False  # Its set-up may hang, and must not hold up the others.
            if not runner.owed:
                continue
            split = runner.owed[0]
            if split.is_done or split.is_warm_up:
                self._replace(runner)
            elif not (runner.backup or any(split in r.owed for r in runners if r not in stuck)):
                runner.backup = self._start(runner.worker, None)
                runner.backup.ask(split, now)

    def _replace(self, runner: Runner) -> None:
        log.warning(
            "The loader on %s has made no progress for %.0f s, and is replaced.",
            runner.where,
            self._clock() - runner.progress_at,
        )
        self._close(runner)

    def _chosen(self) -> list[Runner]:
        return [self._runners.by_key[key] for key in self.chosen if key in self._runners.by_key]

    def _dispatch(self) -> None:
        now, by_key = self._clock(), self._runners.by_key
        chosen = [runner for runner in self._chosen() if not self._handovers.is_catching_up(runner)]
        ready = [runner for runner in by_key.values() if runner.is_ready]
        late = choice.late(ready, now)
        usable = [runner for runner in chosen if runner.is_ready and runner not in late]
        # One more runner is asked for what a late one owes. If the data is at fault, a third
        # would only be tied up as well.
        asked = collections.Counter(split for runner in ready for split in runner.owed)
        overdue = [s for runner in late for s in runner.owed if asked[s] == 1 and not s.pin]
        resting: set[Pin | None] = set()  # A pin's splits are made in their order.
        for split in sorted({*self._waiting.values(), *overdue}, key=lambda split: split.number):
            if not split.is_done:
                if now < split.rests_until or (
                    split.pin and (split.pin in resting or split.pin.is_held)
                ):
                    resting.add(split.pin)
                    continue
                runner = _pinned(split, chosen) if split.pin else _at_home(split, usable)
                runner = runner if runner or split.pin else choice.quickest(usable, now)
                if runner is None or not runner.is_ready:
                    continue
                runner.ask(split, now)
            self._waiting.pop(split.number, None)


def _retry_after_s(runner: Runner) -> float:
    return _REST_S if runner.unreached else _RETRY_S


def _at_home(split: Split, runners: list[Runner]) -> Runner | None:
    if split.home is None:
        return None
    return next((runner for runner in runners if runner.worker.rank == split.home), None)


def _pinned(split: Split, runners: list[Runner]) -> Runner | None:
    """The runner of a split's pin. A pin without one goes to the runner that has the fewest.

    At the start, runners that are not ready count too, or the first would get every pin. One that
    starts later does not, since the rank would have to wait for it.
    """
    pin = split.pin
    assert pin
    if pin.runner is None or not (pin.runner.is_ready or pin.runner.is_awaited):
        if pin.runner:
            pin.runner.pins.discard(pin)
        able = [runner for runner in runners if runner.is_ready or runner.is_awaited]
        pin.runner, warm = None, pin.successor if pin.successor and pin.successor.is_ready else None
        if (
            runner := warm
            or _at_home(split, able)
            or min(able, key=lambda r: sum(not p.is_released for p in r.pins), default=None)
        ):
            runner.take(pin)
    return pin.runner
