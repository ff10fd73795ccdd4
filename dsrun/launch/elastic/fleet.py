"""Runs an elastic service: starts and dismisses ranks until there are as many as are wanted.

A *rank* is one of the service's numbered processes, and has one worker. The *leader* is the rank
that runs the coordinator, which says how many it wants. Hosts are *listed* by the options or by a
discovery script, each with a number of *slots* for ranks. A *host supervisor* runs one host's
ranks.

`HostPool` says which hosts may be used, and `Fleet` places the ranks on them. A host that has
failed *cools down*: it gets no new rank for a while. A rank that is dismissed *drains*: it leaves
once trainers have read what it holds.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import queue
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from dsrun import logs
from dsrun.config.service_options import rank_numbers
from dsrun.launch import command_lines, host_list, multi_host
from dsrun.launch.elastic.discovery import Discovery
from dsrun.launch.host_list import Host
from dsrun.launch.hosts import preflight
from dsrun.launch.hosts.preflight import HostReport, check_hosts
from dsrun.launch.layout import LaunchPlan, rank_environment
from dsrun.launch.multi_host import HERE
from dsrun.launch.ranks import Departure, Ranks
from dsrun.launch.spec import LaunchSpec
from dsrun.launch.sync.copies import Copies
from dsrun.logs import LOGGER
from dsrun.net.messages import Message
from dsrun.net.messages.launch import Leading, Room, Wanted
from dsrun.process import threads

# A rank that has ended unasked is replaced only after this long. The whole service may be ending,
# and its leader may have yet to say so.
_HOLD_S = 1.0
_FORGIVEN_S = 600.0  # So long after a cool-down, a host's failures are forgotten.


@dataclasses.dataclass
class _Member:
    """A rank that takes up a slot on a host."""

    host: str
    addition: int = 0  # 0 for the service's first ranks, and n for the nth that was added.
    ended_at_s: float | None = None  # When it was first seen to have ended unasked.


class Fleet:
    """Starts and dismisses ranks to match the number that the coordinator wants, and the listed
    hosts.
    """

    def __init__(
        self,
        spec: LaunchSpec,
        layout: LaunchPlan,
        ranks: Ranks,
        command: Sequence[str],
        dispatchers: int,
        copies: Copies | None = None,
    ) -> None:
        """`layout` says where the first ranks run, and `command` is what every rank runs.

        `copies` is given under --sync, and copies this Python and project to each new host.
        """
        self._copies = copies
        self._spec, self._ranks, self._command = spec, ranks, command
        self._silence_s, self._group_size = layout.silence_s, layout.size // dispatchers
        self._environ = rank_environment(spec)
        self._discovery = Discovery(spec)
        # This stands for the list of hosts if the user has named none.
        self._only_here = (Host(HERE, spec.most),)
        if layout.sites:
            hosts = {rank: site.report.name for site in layout.sites for rank in site.ranks}
            known = [site.report for site in layout.sites]
        else:
            used = host_list.fill(spec.hosts or self._only_here, layout.size)
            hosts = dict(enumerate(host.name for host in used for _ in range(host.slots)))
            known = [HostReport(host.name) for host in used]
        self._members = {rank: _Member(host) for rank, host in hosts.items()}
        self._pool = HostPool(known, spec.cooldown_s, self._check)
        self._wanted = spec.num_proc
        self._additions = itertools.count(1)
        # Rank numbers are given out in a cycle, so that a number is reused as late as possible.
        numbers = range(rank_numbers(spec.most))
        self._numbers = itertools.islice(itertools.cycle(numbers), layout.size, None)
        self._room: Room | None = None  # What the leader was last told.
        self._unlisted_in_use: set[str] = set()  # Kept so that each such host is logged once.
        ranks.on_report.insert(0, self._take_report)
        # This goes first, so that a later callback tells new ranks their leader at once.
        ranks.on_step.insert(0, self._step)

    def close(self) -> None:
        self._discovery.close()

    def _check(self, names: Sequence[str]) -> Iterator[HostReport]:
        """Yield a report on each host. Under --sync, a host first gets its copy."""
        if not self._copies:
            yield from self._probe(names)
            return
        for name, problem in self._copies.as_ready(names):
            yield from [HostReport(name, problem=problem)] if problem else self._probe([name])

    def _probe(self, names: Sequence[str]) -> list[HostReport]:
        return preflight.compare(
            check_hosts(self._spec, names, self._environ), None, tensorflow=True
        )

    def _take_report(self, rank: int, report: Message) -> None:
        """Note how many ranks the leader wants. A new leader has to be told the room again."""
        if isinstance(report, Wanted) and rank == self._ranks.leader:
            self._wanted = min(max(report.ranks, self._spec.least), self._spec.most)
        elif isinstance(report, Leading):
            self._room = None

    def _step(self) -> None:
        """Bring the ranks into line with the wanted number and the listed hosts."""
        self._pool.update(self._discovery.hosts or self._only_here, self._ranks.clock_s)
        self._free_slots_of_ended_ranks()
        kept, unlisted = self._part_by_listed_slots()
        # Ranks that ended within the last `_HOLD_S` are not replaced yet.
        just_ended = sum(member.ended_at_s is not None for member in self._members.values())
        for _ in range(self._wanted - len(kept) - just_ended):
            if (rank := self._start_one()) is None:
                break
            kept.append(rank)
        for rank in kept[self._wanted :]:
            # A rank that is merely not needed may take any time to drain.
            self._ranks.dismiss(rank, is_patient=True)
        self._drain_unlisted(unlisted, kept)
        self._tell_room(kept)

    def _part_by_listed_slots(self) -> tuple[list[int], list[int]]:
        """Divide the ranks that stay into those that have a listed slot and those that have none.

        In each list, the rank that is to be dismissed first comes last.
        """
        staying = [
            rank
            for rank, member in self._members.items()
            if member.ended_at_s is None and not self._ranks.records[rank].departure
        ]
        kept, unlisted, counts = [], [], collections.Counter[str]()
        for rank in sorted(staying, key=self._dispensability):
            host = self._members[rank].host
            counts[host] += 1
            if counts[host] <= self._pool.slots.get(host, 0):
                kept.append(rank)
            else:
                unlisted.append(rank)
        return kept, unlisted

    def _dispensability(self, rank: int) -> tuple[bool, int, int, int]:
        """A sort key that is highest for the rank to dismiss first.

        The newest go first, and the leader last. The service's first ranks form a group of
        consecutive numbers for each dispatcher. They go from each group in turn, so that the groups
        shrink evenly.
        """
        addition = self._members[rank].addition
        return rank != self._ranks.leader, addition, rank % self._group_size, rank

    def _free_slots_of_ended_ranks(self) -> None:
        """Forget the ranks that have ended.

        One that was not dismissed keeps its slot for `_HOLD_S`, and then makes its host cool down.
        """
        now_s = self._ranks.clock_s
        for rank in self._members.keys() - self._ranks.live():
            member = self._members[rank]
            if self._ranks.records[rank].departure is Departure.DISMISSED:
                del self._members[rank]
            elif member.ended_at_s is None:
                member.ended_at_s = now_s
            elif now_s - member.ended_at_s > _HOLD_S:
                del self._members[rank]
                self._pool.note_loss(member.host, now_s)

    def _free_slots(self) -> dict[str, int]:
        """The free slots of each usable host. A rank that is leaving still uses its slot."""
        taken = collections.Counter(member.host for member in self._members.values())
        return {name: self._pool.slots[name] - taken[name] for name in self._pool.usable()}

    def _start_one(self) -> int | None:
        """Start a rank on the emptiest host, and return its number. None if there is no room."""
        free = {name: count for name, count in self._free_slots().items() if count > 0}
        if not free or len(self._members) >= rank_numbers(self._spec.most):
            return None
        name = max(free, key=lambda each: free[each] / self._pool.slots[each])
        rank = next(number for number in self._numbers if number not in self._members)
        command, within_s = [*self._command, f"--added-as={rank}"], self._spec.start_timeout_s
        # Use the host's supervisor only if it has a rank that stays. A supervisor ends with its
        # last rank, so one whose ranks are all leaving may be about to end.
        staying = self._ranks.staying() & self._members.keys()
        neighbours = [other for other in staying if self._members[other].host == name]
        LOGGER.debug(
            "starting rank %d on %s", rank, name, extra=logs.event("adding", added=rank, on=name)
        )
        if neighbours:
            self._ranks.add_beside(max(neighbours), rank, command, within_s)
        else:
            argv = command_lines.host_supervisor(sys.executable, range(rank, rank + 1), command)
            report = self._pool.usable()[name]
            start, environ = multi_host.on_one_host(
                self._spec, report, rank, argv, self._environ, self._silence_s
            )
            self._ranks.add_host(name, start, environ, within_s)
        self._members[rank] = _Member(name, next(self._additions))
        return rank

    def _drain_unlisted(self, unlisted: Sequence[int], kept: Sequence[int]) -> None:
        """Dismiss the ranks that have no slot any more, once another one can serve."""
        hosts = {self._members[rank].host for rank in unlisted}
        # A rank can serve if it has imported its framework and its heartbeats arrive.
        if self._ranks.with_framework() & self._ranks.responsive() & set(kept):
            for host in sorted(hosts):
                own = [rank for rank in unlisted if self._members[rank].host == host]
                LOGGER.info(
                    "draining rank(s) %s on %s, whose slots are no longer listed",
                    ", ".join(map(str, sorted(own))),
                    host,
                    extra=logs.event("draining", ranks=own),
                )
            for rank in self._ranks.live().intersection(unlisted):
                self._ranks.dismiss(rank)
        elif not kept and hosts - self._unlisted_in_use:
            LOGGER.info("%s stays in use until a listed host works", ", ".join(sorted(hosts)))
        self._unlisted_in_use = hosts

    def _tell_room(self, kept: Sequence[int]) -> None:
        """Tell the leader how many ranks the hosts have room for, whenever that has changed."""
        free, used = self._free_slots(), {member.host for member in self._members.values()}
        most = min(len(kept) + sum(max(count, 0) for count in free.values()), self._spec.most)
        room = Room(self._wanted, most, bool(free.keys() - used))
        if room != self._room and (leader := self._ranks.leader) is not None:
            self._ranks.tell([leader], room)
            self._room = room


@dataclasses.dataclass
class _HostRecord:
    """One host's record. It has a `report` while it is known to work."""

    report: HostReport | None = None
    is_being_checked: bool = False
    failures: int = 0
    retry_at_s: float = 0.0


class HostPool:
    """The hosts that an elastic service may use: those that are listed, checked, and not cooling
    down.

    It checks each host when it appears, and again after its cool-down, which doubles each time.
    """

    def __init__(
        self,
        known: Sequence[HostReport],
        cooldown_s: tuple[float, float],
        check: Callable[[Sequence[str]], Iterable[HostReport]],
    ) -> None:
        """`known` are in use already. `check` is slow, and is called in a thread."""
        self.slots: dict[str, int] = {}  # Of the listed hosts.
        self._records = {report.name: _HostRecord(report) for report in known}
        self._cooldown_s, self._check = cooldown_s, check
        self._checked: queue.SimpleQueue[HostReport] = queue.SimpleQueue()

    def usable(self) -> Mapping[str, HostReport]:
        """The reports of the listed hosts that have passed their check and are not cooling down."""
        return {name: report for name in self.slots if (report := self._records[name].report)}

    def update(self, listed: Sequence[Host], now_s: float) -> None:
        """Take in the latest list and the results of checks, and start the checks that are due."""
        self._set_slots(listed)
        self._forget_unlisted(now_s)
        for _ in range(self._checked.qsize()):
            self._take_result(self._checked.get(), now_s)
        self._start_due_checks(now_s)

    def _set_slots(self, listed: Sequence[Host]) -> None:
        """Take in the list of hosts, and log how it differs from the last one."""
        before, self.slots = self.slots, {host.name: host.slots for host in listed}
        changes = [
            f"{name}:{slots}" for name, slots in self.slots.items() if before.get(name) != slots
        ]
        changes += [f"without {name}" for name in before if name not in self.slots]
        if before and changes:
            LOGGER.info(
                "the hosts have changed: %s",
                ", ".join(changes),
                extra=logs.event("hosts", hosts=self.slots),
            )

    def _forget_unlisted(self, now_s: float) -> None:
        """Drop the records of hosts that are no longer listed, but for their recent failures."""
        for name, record in list(self._records.items()):
            if name not in self.slots and not record.is_being_checked:
                record.report = None
                if not record.failures or now_s > record.retry_at_s + _FORGIVEN_S:
                    del self._records[name]

    def _start_due_checks(self, now_s: float) -> None:
        """Check, in a thread, each listed host that is new or whose cool-down is over."""
        due = []
        for name in self.slots:
            record = self._records.setdefault(name, _HostRecord())
            if not (record.report or record.is_being_checked) and now_s >= record.retry_at_s:
                record.is_being_checked = True
                due.append(name)
        if due:
            threads.start(
                "hosts",
                functools.partial(self._run_check, due),
                functools.partial(self._fail_check, due),
            )

    def _run_check(self, names: Sequence[str]) -> None:
        for report in self._check(names):
            self._checked.put(report)

    def _fail_check(self, names: Sequence[str], error: Exception) -> None:
        for name in names:
            self._checked.put(HostReport(name, problem=f"it could not be checked: {error}"))

    def _take_result(self, report: HostReport, now_s: float) -> None:
        record = self._records[report.name]
        record.is_being_checked = False
        if report.problem:
            wait_s = self._cool_down(record, now_s)
            LOGGER.warning(
                "Can't use %s: %s. It is tried again in %g s.",
                report.name,
                report.problem.rstrip("."),
                wait_s,
            )
        else:
            record.report = report

    def note_loss(self, name: str, now_s: float) -> None:
        """Begin a cool-down for a host that has lost a rank. Further losses during it don't
        count.
        """
        if (record := self._records.get(name)) and record.report:
            wait_s = self._cool_down(record, now_s)
            event = logs.event("cooldown", cooling=name, seconds=wait_s)
            LOGGER.info(
                "%s has lost a rank, and gets no new one for %g s", name, wait_s, extra=event
            )

    def _cool_down(self, record: _HostRecord, now_s: float) -> float:
        """Take a host out of use for a time that doubles with each recent failure, and return that
        time.
        """
        least_s, most_s = self._cooldown_s
        failures = record.failures if now_s < record.retry_at_s + _FORGIVEN_S else 0
        # The exponent is capped so that the product can't overflow a float.
        wait_s = min(least_s * 2 ** min(failures, 32), most_s)
        record.report, record.failures, record.retry_at_s = None, failures + 1, now_s + wait_s
        return wait_s
