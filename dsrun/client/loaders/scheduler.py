"""Gets every split that was asked for from some runner, whichever of them fail.

A split is a piece of work, such as a batch. A runner is a process that makes splits: on one of the
service's workers (the remote side), or in a fork of the trainer (the local side). A chain is a
series of splits that one runner must make in order. All of a loader's state is here in the trainer,
so no fault of the service can lose any of it.

`LocalShare` gives two numbers of forks. `helpers` forks work beside the workers while those are too
slow, and at least `stand_ins` forks do all the work when the service can't be used.

A *handover* moves a chain to another runner. That successor first *catches up*: it is given
*warm-up* splits, which deliver no data and only make it read up to the chain's place. For the last
short gap the chain is *held*, which means that its next splits wait for the successor.
"""

from __future__ import annotations

import collections
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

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
_UNREACHED_GRACE_S = 2  # How long after the timeout `check` raises for workers that give no runner.


class _Survey(NamedTuple):
    """How the runners stand at the start of a dispatch."""

    chosen: list[Runner]  # On this rank's workers, and not busy with a handover.
    usable: list[Runner]  # Those of them that can take any split now.
    late: list[Runner]
    overdue: list[Split]  # Owed by a late runner, and worth asking of a second one.
    held_up: set[Split]  # Owed by a late worker. They go to a fork: the next may be as slow.


class Scheduler:
    """Deals splits out to runners, and asks again where a runner is lost, late or stuck.

    It is a state machine with no threads or sockets. `tick` drives it, and each runner's transport
    calls the `on_` methods. All state changes under the lock `changed`, except in `note_waiting`.

    A late split is also asked of another runner. A runner that makes no progress for half of the
    timeout is replaced once its split is done elsewhere. If no other runner can do that split, a
    backup is started beside the stuck runner, and the one that finishes first stays. The same goes
    for one that is stuck in its set-up.

    Forks of the trainer get work while the workers alone are slower than they would be. A split
    that fails on one side is tried on the other before its failure counts.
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
        """`connect` starts a runner. Without a `count`, each worker has one runner."""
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
        """The number of workers and forks by which a reader sizes its window of splits read ahead.

        The workers count only if they outnumber the forks. Until then, the read-ahead that torch
        would have for the forks alone is enough.
        """
        remote = self._workers if self.chosen else 0
        return remote + self._forks if remote > self._forks else self._forks

    def submit(self, *splits: Split) -> None:
        """Queues new splits, and gives them to runners that have room."""
        with self.changed:
            self._waiting.update({split.number: split for split in splits})
            if self._sides.has_local:
                self._untaken = [*(one for one in self._untaken if not one.is_taken), *splits]
            self._dispatch()

    def recall(self) -> bool:
        """Distrusts the service: closes all runners, and has forks remake each untaken split.

        Returns False, and does nothing, if the service has made none since the last recall.
        """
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
        """Records that the trainer is waiting for one of these splits.

        This only stores a time, and takes no lock.
        """
        self._waited_at = self._clock()

    def check(self) -> None:
        """Raises if the scheduler has failed, or has reached no worker within the timeout."""
        if self.failure:
            raise self.failure
        causes = [runner.unreached for runner in self._runners.connections() if runner.unreached]
        is_overdue = self._clock() - self._reached_at > self.timeout_s + _UNREACHED_GRACE_S
        if causes and is_overdue and not self._is_standing_in:
            raise ServiceUnavailableError(
                f"The service is up, but no worker takes this loader: {'; '.join(causes)}. Check "
                "that this host can reach the workers' ports, and see the service's log."
            )

    def whereabouts(self, split: Split) -> str:
        """Says, for a message, which runners have been asked for a split."""
        with self.changed:
            places = dict.fromkeys(runner.where for runner in self._all() if split in runner.owed)
        return " and ".join(places) or "no worker yet"

    def on_started(self, runner: Runner, returncode: int | None, last_words: str = "") -> None:
        """Records that a runner's process exists. Fails the loader if its set-up keeps crashing.

        `returncode` and `last_words` are the exit status and the last output of the previous runner
        on that worker, if that died and the worker didn't.

        Each such death counts as a crash in the set-up, until `on_ready` resets the count.
        """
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
        """Records that a runner has loaded its task, and can take splits."""
        with self.changed:
            runner.is_ready, runner.setup_crashes = not runner.is_closed, 0
            runner.progress_at = self._clock()
            first = self._runners.by_key.get(runner.worker.incarnation)
            if runner.is_ready and first and not first.owed:
                self._keep_winner(runner, None)
            self._dispatch()
            self.changed.notify_all()

    def on_progress(self, runner: Runner, position: int | None) -> None:
        """Records a sign of life. `position` is the sample, where the runner announces each."""
        with self.changed:
            runner.position, runner.progress_at = position, self._clock()

    def on_answer(self, runner: Runner, answer: Answer) -> None:
        """Takes in the value or the error of a runner's oldest split, and gives out more work.

        A worker's timing also goes to `RunnerCount`, which decides how many runners each worker
        has. A split that is a fraction of a batch counts there as that fraction of its elements.
        """
        with self.changed:
            if runner.is_closed:
                return
            split = runner.owed.popleft()
            runner.since = runner.progress_at = self._clock()
            runner.position = None
            # A split `is_typical` if its time can be compared with others', unlike a warm-up's.
            # `answer.room` says how many more runners would be of use, if this one mostly waited.
            if answer.took_s is not None and split.is_typical:
                runner.times_s.append(answer.took_s / split.batches)
                if self._count and not runner.is_local:
                    elements = answer.elements * min(1, split.batches)
                    self._count.note(elements, answer.took_s, answer.room)
            self._sides.has_local_worked |= runner.is_local and not answer.failure
            self._keep_winner(runner, split.chain)
            if split.side in (None, runner.side):
                self._accept(runner, split, answer)
            if runner.needs_replacing and not (runner.owed or runner.is_closed or self.is_stopping):
                self._renew(runner)
            self._dispatch()
            self.changed.notify_all()

    def _renew(self, runner: Runner) -> None:
        """Replaces a runner that has grown too large with a fresh one on the same worker."""
        self._close(runner)
        successor = self._start(runner.worker, None)
        self._runners.by_key[runner.worker.incarnation] = successor
        successor.times_s, successor.is_leaving = runner.times_s, runner.is_leaving

    def _accept(self, runner: Runner, split: Split, answer: Answer) -> None:
        """Finishes a split with this answer, unless it is a first failure worth a second try."""
        if split.is_done:
            return
        # `first_try` has the runner and the answer of an earlier failure on the other side. A
        # warm-up concerns only its own runner, and so is not tried elsewhere.
        if answer.failure and not (split.first_try or split.is_warm_up):
            other = Side.REMOTE if runner.is_local else Side.LOCAL
            # Once forks have made other splits, a failure in one is put down to the data. Then a
            # worker would have to read the whole chain again, only to fail at the same place.
            is_futile = runner.is_local and split.chain and self._sides.has_local_worked
            if self._has(other) and not is_futile:
                return self._retry_on(runner, split, answer, other)
        if split.first_try and not answer.failure and runner.is_local:
            first, failed = split.first_try
            assert failed.failure
            self._sides.on_cured(first.worker, failed.failure)
        self._has_used_service |= not runner.is_local and not split.is_warm_up
        split.where, split.worker = runner.where, runner.worker.rank
        split.took_s, split.size_bytes = answer.took_s or 0.0, answer.size_bytes
        # A failure's position is that of its sample, or WHOLE if no single sample is at fault.
        split.has_failed_sample = answer.failure is not None and answer.failure.position != WHOLE
        split.finish(answer.value, answer.error)

    def _retry_on(self, runner: Runner, split: Split, answer: Answer, other: Side) -> None:
        """Sends a failed split to the other side, with the rest of its chain.

        A chain with an `opening` tells each new runner where the series stands. Its old runner has
        read past the failed split, and so is closed.
        """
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
        """Fails a split that has killed so many runners that its data must be the cause."""
        if split.deaths and (error := split.deadly_error()):
            failure = failures.describe(error, error.position)
            self._accept(runner, split, Answer(error=error, failure=failure))

    def _has(self, side: Side) -> bool:
        """Whether that side can make splits at the moment.

        The local side can if forks work and at least one fork may stand in for the workers.
        """
        if side is Side.LOCAL:
            return self._sides.has_local and bool(self._local.stand_ins)
        return not self._is_standing_in

    @property
    def _is_standing_in(self) -> bool:
        """Whether forks do all the work, because the service is gone or may not be used."""
        is_gone = self._sides.outlasts_service and self._is_service_known and not self.chosen
        return self._sides.has_local and (self._sides.is_refused or is_gone)

    def _keep_winner(self, winner: Runner, chain: Chain | None) -> None:
        """Of a stuck runner and its backup, keeps the one that has got on, and closes the other."""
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
        """Closes a runner whose connection has ended, and asks others for what it owed.

        Its oldest split becomes a suspect, whose next runner announces each sample. Without a
        `cause`, the runner is only no longer wanted.
        """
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
        """Ends a runner and its backup. What it owes is queued again, unless another was asked."""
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
        """Stops the scheduler. `check` then raises the first such error."""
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
        """Does all that depends on time. Call it every TICK_S.

        `workers` are those that are up, restarting or leaving, or None while that is not known.

        The runners of the first tick are awaited: chains are dealt to them before they are ready.
        That is not done where forks help, since the forks can take the chains meanwhile.
        """
        with self.changed:
            now, before = self._clock(), self._ticked_at
            self._ticked_at = now
            self._is_service_known = workers is not None
            self._follow(workers or [], now)
            for runner in self._runners.connections():
                if before is None:
                    runner.is_awaited = not self._local.helpers
                elif now - before > _PAUSE_S:
                    runner.progress_at = now
            self._announce_releases()
            self._help_stuck_runners(now)
            self._consult_policies(now)
            self._dispatch()

    def _announce_releases(self) -> None:
        """Tells runners of the chains that have ended, so that they can free what they kept.

        An ordinary chain has one runner. Its reader marks it `is_released`, and only that runner is
        told. But an ordered tf.data stream also uses a chain's number for what any number of
        runners keep. `RunnerPool.release_everywhere` puts such a chain into the queue `released`,
        and every runner is told.
        """
        for runner in self._runners.connections():
            for chain in [chain for chain in runner.chains if chain.is_released]:
                runner.chains.remove(chain)
                runner.transport.release(chain)
        while self.released:
            chain = self.released.popleft()
            for runner in self._all():
                runner.transport.release(chain)

    def _consult_policies(self, now: float) -> None:
        """Lets chains move to new runners, and the number of runners on each worker change.

        Each policy is told whether the trainer is starved, which means that it has waited for a
        split lately: within _PAUSE_S for the handovers, and within two ticks for the number of
        runners.
        """
        chosen, since_wait_s = self._chosen(), now - self._waited_at
        runners = list(self._runners.connections())
        self._handovers.tick(runners, chosen, now, is_starved=since_wait_s < _PAUSE_S)
        if self._count and chosen:
            self._count.tick(
                chosen,
                self._workers,
                now,
                is_starved=since_wait_s < 2 * TICK_S,
                is_moving=any(map(self._handovers.is_catching_up, chosen)),
            )

    def _follow(self, workers: Sequence[WorkerInfo], now: float) -> None:
        """Starts and closes runners, so that there is one wherever this rank needs one.

        Runners are wanted on the chosen workers, and on those that have failed to give one so far.
        Forks are kept too, and so is a runner that still has work on a worker that is not down. A
        wanted runner that has closed is replaced after a short delay.

        A runner's key is its worker's `incarnation`, which is the id of one run of that worker. A
        worker's further runners have a suffix, such as "+1", which `original_of` takes off.
        """
        runners = self._runners
        leaving = {worker.incarnation for worker in workers if worker.state == "leaving"}
        up = {worker.incarnation: worker for worker in workers if worker.state == "up"}
        # Others stand in for a worker that gives no runner, and it is asked again meanwhile.
        failing = {
            key: worker
            for key, worker in up.items()
            if key in runners.by_key and runners.by_key[key].unreached
        }
        self._choose(workers, [worker for key, worker in up.items() if key not in failing])
        wanted = self.chosen | failing
        for key, runner in runners.by_key.items():
            is_running = original_of(key) in up or original_of(key) in leaving
            is_busy = is_running and not runner.is_closed and (runner.owed or runner.chains)
            if is_busy or (runner.is_local and self._sides.has_local):
                wanted[key] = runner.worker
        # This drops each runner whose key is not wanted, and starts one for each new key.
        runners.follow(wanted, lambda _, worker: self._start(worker, None), self._drop)
        for key, runner in list(runners.by_key.items()):
            runner.is_leaving = original_of(key) in leaving or runner.is_local
            if runner.is_closed and now - runner.since > _retry_after_s(runner):
                runners.by_key[key] = self._start(runner.worker, runner)
        # The timeout in `check` runs only while some worker gives no runner, and no other has one.
        remote = [runner for runner in runners.connections() if not runner.is_local]
        has_one = any(runner.is_started and not runner.is_closed for runner in remote)
        if has_one or not any(runner.unreached for runner in remote):
            self._reached_at = now

    def _choose(self, workers: Sequence[WorkerInfo], usable: Sequence[WorkerInfo]) -> None:
        """Sets `chosen` to this rank's share of the workers."""
        by_rank = {worker.rank: worker for worker in usable}
        known = [worker.rank for worker in workers if worker.state != "leaving"]
        ranks = choice.workers_for(self.place.rank, self.place.size, known, by_rank)
        mine = [by_rank[rank] for rank in ranks[: self._most_workers]]
        each = self._count.each if self._count else 1
        self._workers = len(mine)
        self.chosen = {copy.incarnation: copy for one in mine for copy in copies_of(one, each)}

    def _drop(self, runner: Runner) -> None:
        """Closes a runner that `_follow` no longer wants.

        `_follow` keeps busy runners on live workers, so a remote runner that still owes splits is
        taken to be on a worker that is down. Forks, and the runners of a refused service, are no
        loss.
        """
        self.on_lost(runner, "" if runner.is_local or self._sides.is_refused else _DOWN)

    def _start(self, worker: WorkerInfo, previous: Runner | None) -> Runner:
        runner = Runner(worker, previous, self._clock())
        runner.transport = self._connect(self, runner)
        return runner

    def _all(self) -> list[Runner]:
        """Every runner, backups included."""
        firsts = self._runners.by_key.values()
        return [*firsts, *(runner.backup for runner in firsts if runner.backup)]

    def _help_stuck_runners(self, now: float) -> None:
        """Replaces each runner that makes no progress, or starts a backup beside it."""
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
                continue
            is_asked_elsewhere = any(split in r.owed for r in runners if r not in stuck)
            if not is_asked_elsewhere and (backup := self._back_up(runner, now)):
                backup.ask(split, now)

    def _back_up(self, runner: Runner, now: float) -> Runner | None:
        """Starts a second runner beside a stuck one. Returns None if it has one already."""
        lost = runner.backup
        if lost and not (lost.is_closed and now - lost.since > _retry_after_s(lost)):
            return None
        runner.backup = self._start(runner.worker, lost)
        return runner.backup

    def _replace(self, runner: Runner) -> None:
        """Closes a stuck runner, with a warning.

        Either its backup has taken its place already, or a later tick starts a new runner.
        """
        log.warning(
            "The loader on %s has made no progress for %.0f s, and is replaced.",
            runner.where,
            self._clock() - runner.progress_at,
        )
        self._close(runner)

    def _chosen(self) -> list[Runner]:
        """The runners on the workers that this rank uses."""
        return [self._runners.by_key[key] for key in self.chosen if key in self._runners.by_key]

    def _local_runners(self) -> list[Runner]:
        return [runner for runner in self._runners.connections() if runner.is_local]

    def _fork(self, count: int) -> list[Runner]:
        """Returns so many forks of the trainer, and starts those that don't exist yet.

        Every fork is marked as leaving, so that its chains are handed to workers when possible.
        """
        while len(forks := self._local_runners()) < count:
            worker = local_worker(len(forks))
            self._runners.by_key[worker.incarnation] = runner = self._start(worker, None)
            runner.is_leaving = True
        return forks[:count]

    def _forks_wanted(self, usable: list[Runner], local: list[Runner]) -> int:
        """How many forks should get work: none while the workers alone are as quick.

        Otherwise it is the number of `helpers`, and at least `stand_ins` without the service.
        """
        helpers = self._local.helpers if self._sides.has_local else 0
        if self._is_standing_in:
            return max(helpers, self._local.stand_ins)
        return 0 if helpers and choice.keeps_up(usable, local, helpers) else helpers

    def _dispatch(self) -> None:
        """Gives the waiting and the overdue splits to runners, oldest first, while any has room."""
        if self.is_stopping:
            return
        now = self._clock()
        runners = self._survey(now)
        blocked: set[Chain | None] = set()  # A chain's splits are made in their order.
        is_full = False  # For splits that any runner can take.
        for split in sorted({*self._waiting.values(), *runners.overdue}, key=lambda s: s.number):
            chain, is_held_up = split.chain, split in runners.held_up
            is_plain = not (chain or split.side or is_held_up) and split.cached_at is None
            if is_plain and is_full and not split.is_done:
                continue
            side = self._side_for(split)
            if not split.is_done:
                # A split rests briefly after its runner has died on it, so that the exit status can
                # arrive before the next try. A chain `is_held` at the end of a handover.
                if now < split.rests_until or (chain and (chain in blocked or chain.is_held)):
                    blocked.add(chain)
                    continue
                runner = self._runner_for(split, side, runners)
                if runner is None or not runner.is_ready:
                    is_full |= is_plain
                    continue
                runner.ask(split, now)
            self._waiting.pop(split.number, None)

    def _survey(self, now: float) -> _Survey:
        """Sorts the runners for one dispatch, and decides how many forks get work in it."""
        local = self._local_runners()
        chosen = [runner for runner in self._chosen() if not self._handovers.is_catching_up(runner)]
        ready = [runner for runner in self._runners.by_key.values() if runner.is_ready]
        # A runner is late if its present split takes far longer than the quickest runner would.
        late = choice.late(ready, now)
        usable = [runner for runner in chosen if runner.is_ready and runner not in late]
        self._forks = self._forks_wanted(usable, local)
        if self._forks:
            # While forks get work, a worker's runner also counts as late if it is `behind`, which
            # means that its present split has taken much longer than the quickest fork would need.
            late += choice.behind(usable, local, now)
        usable = [runner for runner in usable if not (runner in late or runner.needs_replacing)]
        # One more runner is asked for what a late one owes. If the data is at fault, a third
        # would only be tied up as well.
        asked = collections.Counter(split for runner in ready for split in runner.owed)
        overdue = [s for runner in late for s in runner.owed if asked[s] == 1 and not s.chain]
        held_up = {split for runner in late if not runner.is_local for split in runner.owed}
        return _Survey(chosen, usable, late, overdue, held_up)

    def _side_for(self, split: Split) -> Side | None:
        """The side on which a split must be made, if any.

        If it was sent to one that has gone since, its first failure becomes its answer.
        """
        side = split.side or (split.chain.side if split.chain else None)
        if side is None or self._has(side):
            return side
        split.side = None
        if split.first_try:
            runner, failed = split.first_try
            self._accept(runner, split, failed)
        return None

    def _runner_for(self, split: Split, side: Side | None, runners: _Survey) -> Runner | None:
        """The runner that should make a split, or None if it is better to wait."""
        forks = 0 if side is Side.REMOTE else self._forks
        if side is Side.LOCAL:
            forks = max(forks, 1)
        if split.chain:
            chosen = [] if side is Side.LOCAL else runners.chosen
            return _runner_of_chain(split, chosen) or _runner_of_chain(split, self._fork(forks))
        is_for_forks = side is Side.LOCAL or (forks and split in runners.held_up)
        usable = [] if is_for_forks else runners.usable
        if runner := _with_cache(split, usable):
            return runner
        if forks:
            # A worker with nothing to do comes before any fork, unless the forks' times show that
            # it is far slower. Otherwise the forks compete with the workers for the split.
            if runner := choice.idle(usable, self._local_runners()):
                return runner
            started = [
                fork for fork in self._fork(forks) if fork.is_ready and not fork.needs_replacing
            ]
            usable = usable + [fork for fork in started if fork not in runners.late]
        return choice.quickest(usable, self._clock())


def _retry_after_s(runner: Runner) -> float:
    """How long after a runner's end the next one is started on its worker."""
    return _UNREACHED_RETRY_S if runner.unreached else _RETRY_S


def _with_cache(split: Split, runners: list[Runner]) -> Runner | None:
    """The runner whose worker has cached this split, if it is among these."""
    if split.cached_at is None:
        return None
    return next((runner for runner in runners if runner.worker.rank == split.cached_at), None)


def _runner_of_chain(split: Split, runners: list[Runner]) -> Runner | None:
    """The runner of a split's chain. A chain without a usable one gets one of these `runners`.

    The first choice is the chain's successor in a handover, the second is the runner whose worker
    has cached the split, and the last is the runner with the fewest open chains. The result is None
    if none of them can take it.

    The loader's first runners (`is_awaited`) can take chains before they are ready, or the first to
    be ready would get every chain. One that starts later can't, since the rank would have to wait
    for it.
    """
    chain = split.chain
    assert chain
    if chain.runner is None or not (chain.runner.is_ready or chain.runner.is_awaited):
        if chain.runner:
            chain.runner.chains.discard(chain)
        able = [runner for runner in runners if runner.is_ready or runner.is_awaited]
        chain.runner = None
        caught_up = chain.successor if chain.successor in able else None
        least_busy = min(able, key=lambda runner: runner.open_chains, default=None)
        if runner := caught_up or _with_cache(split, able) or least_busy:
            runner.take(chain)
    return chain.runner
