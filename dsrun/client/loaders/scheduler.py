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

from dsrun.client.connection import WorkerList
from dsrun.client.loaders import choice
from dsrun.client.loaders.handovers import Handovers
from dsrun.client.loaders.runner_count import RunnerCount, copies_of, original_of
from dsrun.client.loaders.splits import (
    Answer,
    Chain,
    Death,
    LocalShare,
    Runner,
    Side,
    Sides,
    Split,
    Transport,
    local_worker,
)
from dsrun.config.placement import Placement
from dsrun.errors import PipelineError, ServiceUnavailableError
from dsrun.net import failures
from dsrun.net.messages.status import WorkerInfo
from dsrun.net.payload import WHOLE
from dsrun.process.signals import describe_exit

log = logging.getLogger("dsrun")

TICK_S = 0.1
_PAUSE_S = 1.0  # A longer gap between two ticks means that the trainer itself was held up.
_RETRY_S = 0.15
_UNREACHED_RETRY_S = 1.0
_REST_S = 1.0
_DOWN = "the service says that it is down"
_SETUP_CRASHES = 3


class Scheduler:
    """A state machine with no threads or sockets. Transports and `tick` drive it.

    A late split is also asked of another runner. A runner that makes no progress for half of the
    timeout is replaced once its split is done elsewhere. If no other runner can do that split, a
    backup is started beside the stuck runner, and the one that finishes first stays. The same goes
    for one that is stuck in its set-up.

    Forks of the trainer are runners too. They get work while the workers alone are slower than they
    would be. A split that fails on one side is tried on the other before its failure counts.
    """

    def __init__(
        self,
        connect: Callable[[Scheduler, Runner], Transport],
        sides: Sides,
        local: LocalShare,
        changed: threading.Condition,
        clock: Callable[[], float] = time.monotonic,
        most_workers: int | None = None,
        count: RunnerCount | None = None,
    ) -> None:
        """Without a `count`, each worker has one runner."""
        self.changed = changed
        self.place, self.timeout_s = Placement(0, 1, ""), math.inf  # Set them before each tick.
        self.failure: Exception | None = None
        self.is_stopping = False
        self.released: collections.deque[Chain] = collections.deque()  # For all runners to hear of.
        self._most_workers, self._count, self._workers = most_workers, count, 0
        # The workers that this rank uses, by incarnation. Each has a copy for each further runner.
        self.chosen: dict[str, WorkerInfo] = {}
        self._connect, self._sides, self._local, self._clock = connect, sides, local, clock
        self._runners: WorkerList[str, Runner] = WorkerList()  # The latest on each worker.
        self._waiting: dict[int, Split] = {}
        self._untaken: list[Split] = []
        self._ticked_at: float | None = None
        self._reached_at = clock()
        self._handovers = Handovers(self._close, clock(), local.former_pass_s)
        self._waited_at = -math.inf
        self._is_service_known = self._has_used_service = False
        self._forks = 0  # That get work at the moment.

    @property
    def workers_in_use(self) -> int:
        """Forks count only beside more workers. Until then, torch's own read-ahead is enough."""
        remote = self._workers if self.chosen else 0
        return remote + self._forks if remote > self._forks else self._forks

    def submit(self, *splits: Split) -> None:
        with self.changed:
            self._waiting.update({split.number: split for split in splits})
            if self._sides.has_local:
                self._untaken = [*(one for one in self._untaken if not one.is_taken), *splits]
            self._dispatch()

    def recall(self) -> bool:
        """Have all that is not yet taken made again, if the service has had a part. Says if so."""
        with self.changed:
            if not self._has_used_service:
                return False
            self._has_used_service, self.chosen = False, {}
            for runner in self._runners.connections():
                self._close(runner)
            self._runners.by_key.clear()
            again = [split for split in self._untaken if not split.is_taken]
            for chain in {split.chain for split in again if split.chain}:
                chain.on_recall()
            for split in again:
                split.is_done, split.value, split.error, split.where = False, None, None, ""
                split.side, self._waiting[split.number] = Side.LOCAL, split
            self._dispatch()
            return True

    def note_waiting(self) -> None:
        """The trainer is waiting for one of these splits."""
        self._waited_at = self._clock()

    def check(self) -> None:
        """Raise where waiting has become pointless."""
        if self.failure:
            raise self.failure
        causes = [runner.unreached for runner in self._runners.connections() if runner.unreached]
        if (
            causes
            and not self._is_standing_in
            and self._clock() - self._reached_at > self.timeout_s + 2
        ):
            raise ServiceUnavailableError(
                f"The service is up, but no worker takes this loader: {'; '.join(causes)}. Check "
                "that this host can reach the workers' ports, and see the service's log."
            )

    def whereabouts(self, split: Split) -> str:
        with self.changed:
            places = dict.fromkeys(runner.where for runner in self._all() if split in runner.owed)
        return " and ".join(places) or "no worker yet"

    def on_started(self, runner: Runner, returncode: int | None, last_words: str = "") -> None:
        """The last two are of the previous runner, if that died and its worker didn't."""
        with self.changed:
            previous, runner.previous = runner.previous, None
            runner.is_started, runner.unreached, runner.progress_at = True, None, self._clock()
            if previous is None or returncode is None:
                return
            if previous.death:
                split, death = previous.death
                death.returncode, death.last_words, split.rests_until = returncode, last_words, 0.0
                self._fail_if_deadly(previous, split)
            runner.setup_crashes += 1
            if runner.setup_crashes > _SETUP_CRASHES:
                self.fail(
                    PipelineError(
                        f"Setting up the loader kills its process on {runner.where} each time: it "
                        f"{describe_exit(returncode, hint=True)}.{last_words}"
                    )
                )
            self.changed.notify_all()

    def on_ready(self, runner: Runner) -> None:
        with self.changed:
            runner.is_ready, runner.setup_crashes = not runner.is_closed, 0
            runner.progress_at = self._clock()
            first = self._runners.by_key.get(runner.worker.incarnation)
            if runner.is_ready and first and not first.owed:
                self._settle_race(runner, None)
            self._dispatch()
            self.changed.notify_all()

    def on_progress(self, runner: Runner, position: int | None) -> None:
        """`position` is given where the runner announces every one."""
        with self.changed:
            runner.position, runner.progress_at = position, self._clock()

    def on_answer(self, runner: Runner, answer: Answer) -> None:
        """The runner has made its first split, or has failed to."""
        with self.changed:
            if runner.is_closed:
                return
            split = runner.owed.popleft()
            runner.since = runner.progress_at = self._clock()
            runner.position = None
            if answer.took_s is not None and split.is_typical:
                runner.times_s.append(answer.took_s / split.batches)
                if self._count and not runner.is_local:
                    self._count.note(
                        answer.elements * min(1, split.batches), answer.took_s, answer.room
                    )
            self._sides.has_local_worked |= runner.is_local and not answer.failure
            self._settle_race(runner, split.chain)
            if split.side in (None, runner.side):
                self._conclude(runner, split, answer)
            if runner.is_worn and not (runner.owed or runner.is_closed or self.is_stopping):
                self._renew(runner)
            self._dispatch()
            self.changed.notify_all()

    def _renew(self, runner: Runner) -> None:
        self._close(runner)
        successor = self._runners.by_key[runner.worker.incarnation] = self._start(
            runner.worker, None
        )
        successor.times_s, successor.is_leaving = runner.times_s, runner.is_leaving

    def _conclude(self, runner: Runner, split: Split, answer: Answer) -> None:
        if split.is_done:
            return
        if answer.failure and not (split.first_try or split.is_warm_up):
            other = Side.REMOTE if runner.is_local else Side.LOCAL
            # A series would have to be read again there, only to fail at the same place.
            is_futile = runner.is_local and split.chain and self._sides.has_local_worked
            if self._has(other) and not is_futile:
                return self._send_over(runner, split, answer, other)
        if split.first_try and not answer.failure and runner.is_local:
            first, failed = split.first_try
            assert failed.failure
            self._sides.on_cured(first.worker, failed.failure)
        self._has_used_service |= not runner.is_local and not split.is_warm_up
        split.where, split.worker = runner.where, runner.worker.rank
        split.took_s, split.size_bytes = answer.took_s or 0.0, answer.size_bytes
        split.has_failed_sample = answer.failure is not None and answer.failure.position != WHOLE
        split.finish(answer.value, answer.error)

    def _send_over(self, runner: Runner, split: Split, answer: Answer, other: Side) -> None:
        split.first_try, split.deaths, chain = (runner, answer), [], split.chain
        for moved in [split, *(later for later in runner.owed if chain and later.chain is chain)]:
            moved.side, self._waiting[moved.number] = other, moved
        if chain:
            chain.side, chain.runner = other, None
            runner.chains.discard(chain)
            if chain.opening:  # Its copy of the dataset has gone past that split.
                self._close(runner)
            else:
                runner.transport.release(chain)

    def _fail_if_deadly(self, runner: Runner, split: Split) -> None:
        if split.deaths and (error := split.deadly_error()):
            failure = failures.describe(error, error.position)
            self._conclude(runner, split, Answer(error=error, failure=failure))

    def _has(self, side: Side) -> bool:
        if side is Side.LOCAL:
            return self._sides.has_local and bool(self._local.stand_ins)
        return not self._is_standing_in

    @property
    def _is_standing_in(self) -> bool:
        is_gone = self._sides.outlasts_service and self._is_service_known and not self.chosen
        return self._sides.has_local and (self._sides.is_refused or is_gone)

    def _settle_race(self, winner: Runner, chain: Chain | None) -> None:
        incarnation = winner.worker.incarnation
        first = self._runners.by_key[incarnation]
        if first.backup is winner:
            first.backup, self._runners.by_key[incarnation] = None, winner
            self._replace(first)
            if chain:
                winner.take(chain)
        elif backup := winner.backup:
            winner.backup = None
            self._close(backup)

    def on_lost(self, runner: Runner, cause: str) -> None:
        """Without a `cause`, it is only no longer wanted."""
        with self.changed:
            if runner.is_closed:
                return
            if not runner.is_started and cause:
                runner.unreached = f"{runner.where}: {cause.rstrip('.')}"
            if runner.owed and cause:
                first = runner.owed[0]
                first.is_suspect = True
                if runner.position is not None:
                    runner.death = first, Death(runner.position, runner.where)
                    first.deaths.append(runner.death[1])
                    first.rests_until = self._clock() + _REST_S
                    self._fail_if_deadly(runner, first)
            if cause and any(not (split.is_done or split.is_warm_up) for split in runner.owed):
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
            self.is_stopping = True
            for runner in self._runners.connections():
                self._close(runner)
            self._waiting, self._untaken = {}, []

    def tick(self, workers: Sequence[WorkerInfo] | None) -> None:
        """Call it every TICK_S, with the workers that are up, restarting or leaving, if known."""
        with self.changed:
            now, before = self._clock(), self._ticked_at
            self._ticked_at = now
            self._is_service_known = workers is not None
            self._follow(workers or [], now)
            released = [self.released.popleft() for _ in range(len(self.released))]
            for runner in self._runners.connections():
                if before is None:
                    runner.is_awaited = not self._local.helpers
                elif now - before > _PAUSE_S:
                    runner.progress_at = now
                for chain in [chain for chain in runner.chains if chain.is_released]:
                    runner.chains.remove(chain)
                    runner.transport.release(chain)
            for chain, runner in itertools.product(released, self._all()):
                runner.transport.release(chain)
            self._unstick(now)
            is_starved = now - self._waited_at < _PAUSE_S
            self._handovers.tick(
                list(self._runners.connections()), self._chosen(), now, is_starved=is_starved
            )
            if self._count and (chosen := self._chosen()):
                self._count.tick(
                    chosen,
                    self._workers,
                    now,
                    is_starved=now - self._waited_at < 2 * TICK_S,
                    is_moving=any(map(self._handovers.is_catching_up, chosen)),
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
        ranks = choice.workers_for(self.place.rank, self.place.size, known, able)
        mine, each = (
            [up[rank] for rank in ranks[: self._most_workers]],
            self._count.each if self._count else 1,
        )
        self._workers = len(mine)
        self.chosen = {copy.incarnation: copy for one in mine for copy in copies_of(one, each)}
        running = {*leaving, *(worker.incarnation for worker in up.values())}
        busy = {
            key: runner.worker
            for key, runner in self._runners.by_key.items()
            if original_of(key) in running
            and not runner.is_closed
            and (runner.owed or runner.chains)
        }
        forks = {
            r.worker.incarnation: r.worker for r in self._local_runners() * self._sides.has_local
        }
        self._runners.follow(
            self.chosen | failing | busy | forks,
            lambda _, worker: self._start(worker, None),
            lambda runner: self.on_lost(
                runner, "" if runner.is_local or self._sides.is_refused else _DOWN
            ),
        )
        for key, runner in list(self._runners.by_key.items()):
            runner.is_leaving = original_of(key) in leaving or runner.is_local
            if runner.is_closed and now - runner.since > _retry_after_s(runner):
                self._runners.by_key[key] = self._start(runner.worker, runner)
        runners = [runner for runner in self._runners.connections() if not runner.is_local]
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
        limit_s = choice.stuck_after_s(runners, self.timeout_s)
        stuck = [runner for runner in runners if now - runner.progress_at > limit_s]
        for runner in stuck:
            runner.is_awaited = False  # Its set-up may hang, and must not hold up the others.
            if not runner.owed:
                if runner.is_started and not (runner.is_ready or runner.is_closed):
                    self._back_up(runner, now)
                continue
            split = runner.owed[0]
            if split.is_done or split.is_warm_up:
                self._replace(runner)
            elif not any(split in r.owed for r in runners if r not in stuck) and (
                backup := self._back_up(runner, now)
            ):
                backup.ask(split, now)

    def _back_up(self, runner: Runner, now: float) -> Runner | None:
        """A new backup, where it has none or that is lost."""
        lost = runner.backup
        if lost and not (lost.is_closed and now - lost.since > _retry_after_s(lost)):
            return None
        runner.backup = self._start(runner.worker, lost)
        return runner.backup

    def _replace(self, runner: Runner) -> None:
        log.warning(
            "The loader on %s has made no progress for %.0f s, and is replaced.",
            runner.where,
            self._clock() - runner.progress_at,
        )
        self._close(runner)

    def _chosen(self) -> list[Runner]:
        return [self._runners.by_key[key] for key in self.chosen if key in self._runners.by_key]

    def _local_runners(self) -> list[Runner]:
        return [runner for runner in self._runners.connections() if runner.is_local]

    def _fork(self, count: int) -> list[Runner]:
        """So many forks of the trainer, which are started only now that there is work for them."""
        while len(forks := self._local_runners()) < count:
            worker = local_worker(len(forks))
            self._runners.by_key[worker.incarnation] = runner = self._start(worker, None)
            runner.is_leaving = True
        return forks[:count]

    def _forks_wanted(self, usable: list[Runner], local: list[Runner]) -> int:
        helpers = self._local.helpers * self._sides.has_local
        if self._is_standing_in:
            return max(helpers, self._local.stand_ins)
        return 0 if helpers and choice.keeps_up(usable, local, helpers) else helpers

    def _dispatch(self) -> None:
        if self.is_stopping:
            return
        now, local = self._clock(), self._local_runners()
        chosen = [runner for runner in self._chosen() if not self._handovers.is_catching_up(runner)]
        ready = [runner for runner in self._runners.by_key.values() if runner.is_ready]
        late = choice.late(ready, now)
        usable = [runner for runner in chosen if runner.is_ready and runner not in late]
        self._forks = self._forks_wanted(usable, local)
        late += choice.behind(usable, local, now) if self._forks else []
        usable = [runner for runner in usable if not (runner in late or runner.is_worn)]
        # One more runner is asked for what a late one owes. If the data is at fault, a third
        # would only be tied up as well.
        asked = collections.Counter(split for runner in ready for split in runner.owed)
        overdue = [s for runner in late for s in runner.owed if asked[s] == 1 and not s.chain]
        # What a late worker owes goes to a fork, since the next worker may be as slow.
        held_up = {split for runner in late if not runner.is_local for split in runner.owed}
        resting: set[Chain | None] = set()  # A chain's splits are made in their order.
        is_full = False  # For splits that any runner can take.
        for split in sorted({*self._waiting.values(), *overdue}, key=lambda split: split.number):
            is_plain = (
                not (split.chain or split.side or split in held_up) and split.cached_at is None
            )
            if is_plain and is_full and not split.is_done:
                continue
            if (side := split.side or (split.chain and split.chain.side)) and not self._has(side):
                side = split.side = None
                if split.first_try:
                    self._conclude(split.first_try[0], split, split.first_try[1])
            if not split.is_done:
                if now < split.rests_until or (
                    split.chain and (split.chain in resting or split.chain.is_held)
                ):
                    resting.add(split.chain)
                    continue
                forks = 0 if side is Side.REMOTE else max(self._forks, side is Side.LOCAL)
                if split.chain:
                    runner = self._for_chain(split, [] if side is Side.LOCAL else chosen, forks)
                else:
                    is_for_forks = side is Side.LOCAL or bool(forks and split in held_up)
                    runner = self._for_any(split, [] if is_for_forks else usable, forks, late)
                if runner is None or not runner.is_ready:
                    is_full |= is_plain
                    continue
                runner.ask(split, now)
            self._waiting.pop(split.number, None)

    def _for_chain(self, split: Split, chosen: list[Runner], forks: int) -> Runner | None:
        return _runner_of_chain(split, chosen) or _runner_of_chain(split, self._fork(forks))

    def _for_any(
        self, split: Split, usable: list[Runner], forks: int, late: list[Runner]
    ) -> Runner | None:
        runner = _with_cache(split, usable)
        if forks and not runner:
            runner = choice.idle(usable, self._local_runners())
            started = self._fork(0 if runner else forks)
            usable = usable + [r for r in started if r.is_ready and not (r in late or r.is_worn)]
        return runner or choice.quickest(usable, self._clock())


def _retry_after_s(runner: Runner) -> float:
    return _UNREACHED_RETRY_S if runner.unreached else _RETRY_S


def _with_cache(split: Split, runners: list[Runner]) -> Runner | None:
    if split.cached_at is None:
        return None
    return next((runner for runner in runners if runner.worker.rank == split.cached_at), None)


def _runner_of_chain(split: Split, runners: list[Runner]) -> Runner | None:
    """The runner of a split's chain. A chain without one goes to the runner that has the fewest.

    At the start, runners that are not ready count too, or the first would get every chain. One that
    starts later does not, since the rank would have to wait for it.
    """
    chain = split.chain
    assert chain
    if chain.runner is None or not (chain.runner.is_ready or chain.runner.is_awaited):
        if chain.runner:
            chain.runner.chains.discard(chain)
        able = [runner for runner in runners if runner.is_ready or runner.is_awaited]
        chain.runner, warm = None, chain.successor if chain.successor in able else None
        if (
            runner := warm
            or _with_cache(split, able)
            or min(able, key=lambda r: sum(not p.is_released for p in r.chains), default=None)
        ):
            runner.take(chain)
    return chain.runner
