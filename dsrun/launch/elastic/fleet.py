"""Starts and dismisses ranks until they are as many as is wanted, and on listed hosts."""

from __future__ import annotations

import collections
import itertools
import sys
from collections.abc import Iterator, Sequence

from dsrun import logs
from dsrun.config.service_options import rank_numbers
from dsrun.launch import command_lines, host_list, multi_host
from dsrun.launch.elastic.discovery import Discovery
from dsrun.launch.elastic.host_pool import HostPool
from dsrun.launch.host_list import Host
from dsrun.launch.hosts import reports
from dsrun.launch.hosts.preflight import check_hosts
from dsrun.launch.hosts.reports import HostReport
from dsrun.launch.hosts.sites import HERE
from dsrun.launch.layout import LaunchPlan, rank_environment
from dsrun.launch.spec import LaunchSpec
from dsrun.launch.steered_ranks import SteeredRanks
from dsrun.launch.sync.copies import Copies
from dsrun.logs import LOGGER
from dsrun.net.messages import Message
from dsrun.net.messages.launch import Leading, Room, Wanted

# A rank's end may turn out to be that of the whole service, whose leader has yet to say so.
_HOLD_S = 1.0


class Fleet:
    """The mechanism alone: how many ranks there should be is the coordinator's decision."""

    def __init__(
        self,
        spec: LaunchSpec,
        layout: LaunchPlan,
        ranks: SteeredRanks,
        command: Sequence[str],
        dispatchers: int,
        copies: Copies | None = None,
    ) -> None:
        self._copies = copies
        self._spec, self._ranks, self._command = spec, ranks, command
        self._silence_s, self._group_size = layout.silence_s, layout.size // dispatchers
        self._environ = rank_environment(spec)
        self._discovery = Discovery(spec)
        self._only_here = (Host(HERE, spec.most),)
        if layout.sites:
            self._hosts = {rank: site.report.name for site in layout.sites for rank in site.ranks}
            known = [site.report for site in layout.sites]
        else:
            used = host_list.fill(spec.hosts or self._only_here, layout.size)
            self._hosts = dict(enumerate(host.name for host in used for _ in range(host.slots)))
            known = [HostReport(host.name) for host in used]
        self._pool = HostPool(known, spec.cooldown_s, self._check)
        self._wanted = spec.num_proc
        self._added: list[int] = []  # Oldest first.
        self._ended_at_s: dict[int, float] = {}
        numbers = range(rank_numbers(spec.most))  # In turn, so that each rests before its next use.
        self._numbers = itertools.islice(itertools.cycle(numbers), layout.size, None)
        self._room: Room | None = None
        self._stranded: set[str] = set()
        ranks.steerers.insert(0, self)

    def close(self) -> None:
        self._discovery.close()

    def _check(self, names: Sequence[str]) -> Iterator[HostReport]:
        if not self._copies:
            yield from self._probe(names)
        for name, problem in self._copies.as_ready(names) if self._copies else ():
            yield from [HostReport(name, problem=problem)] if problem else self._probe([name])

    def _probe(self, names: Sequence[str]) -> list[HostReport]:
        return reports.compare(check_hosts(self._spec, names, self._environ), None, tensorflow=True)

    def take(self, rank: int, report: Message) -> None:
        if isinstance(report, Wanted) and rank == self._ranks.leader:
            self._wanted = min(max(report.ranks, self._spec.least), self._spec.most)
        elif isinstance(report, Leading):
            self._room = None

    def step(self) -> None:
        self._pool.update(self._discovery.hosts or self._only_here, self._ranks.clock_s)
        self._note_ends()
        staying = sorted(
            self._hosts.keys() - self._ranks.leaving - self._ended_at_s.keys(),
            key=self._dispensability,
        )
        kept, counts = [], collections.Counter[str]()
        for rank in staying:
            host = self._hosts[rank]
            counts[host] += 1
            kept += [rank] * (counts[host] <= self._pool.slots.get(host, 0))
        for _ in range(self._wanted - len(kept) - len(self._ended_at_s)):
            if not self._start_one(kept):
                break
        for rank in kept[self._wanted :]:
            self._ranks.dismiss(rank, is_patient=True)
        self._clear_hosts([rank for rank in staying if rank not in kept], kept)
        self._tell_room(kept)

    def _dispensability(self, rank: int) -> tuple[bool, int, int, int]:
        """The newest go first, and then one of each dispatcher's group in turn."""
        age = self._added.index(rank) if rank in self._added else -1
        return rank != self._ranks.leader, age, rank % self._group_size, rank

    def _note_ends(self) -> None:
        ranks, now_s = self._ranks, self._ranks.clock_s
        for rank in self._hosts.keys() - ranks.live():
            is_asked = rank in ranks.dismissed
            if is_asked or now_s - self._ended_at_s.setdefault(rank, now_s) > _HOLD_S:
                host = self._hosts.pop(rank)
                self._ended_at_s.pop(rank, None)
                self._added = [other for other in self._added if other != rank]
                if not is_asked:
                    self._pool.note_loss(host, now_s)

    def _free_slots(self) -> dict[str, int]:
        """A rank that is leaving still uses its slot."""
        taken = collections.Counter(self._hosts.values())
        return {name: self._pool.slots[name] - taken[name] for name in self._pool.usable()}

    def _start_one(self, kept: list[int]) -> bool:
        free = {name: count for name, count in self._free_slots().items() if count > 0}
        if not free or len(self._hosts) >= rank_numbers(self._spec.most):
            return False
        name = max(free, key=lambda each: free[each] / self._pool.slots[each])
        rank = next(number for number in self._numbers if number not in self._hosts)
        command, within_s = [*self._command, f"--added-as={rank}"], self._spec.start_timeout_s
        # A host supervisor ends with its last rank, so one with only leavers may be about to.
        neighbours = [
            r for r in self._ranks.live() - self._ranks.leaving if self._hosts.get(r) == name
        ]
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
        self._hosts[rank] = name
        self._added.append(rank)
        kept.append(rank)
        return True

    def _clear_hosts(self, unlisted: Sequence[int], kept: Sequence[int]) -> None:
        """Dismiss the ranks that have no slot any more, once another one can serve."""
        hosts = {self._hosts[rank] for rank in unlisted}
        if self._ranks.loaded & self._ranks.responsive() & set(kept):
            for host in sorted(hosts):
                own = [rank for rank in unlisted if self._hosts[rank] == host]
                LOGGER.info(
                    "draining rank(s) %s on %s, whose slots are no longer listed",
                    ", ".join(map(str, sorted(own))),
                    host,
                    extra=logs.event("draining", ranks=own),
                )
            for rank in self._ranks.live().intersection(unlisted):
                self._ranks.dismiss(rank)
        elif not kept and hosts - self._stranded:
            LOGGER.info("%s stays in use until a listed host works", ", ".join(sorted(hosts)))
        self._stranded = hosts

    def _tell_room(self, kept: Sequence[int]) -> None:
        free, used = self._free_slots(), set(self._hosts.values())
        most = min(len(kept) + sum(max(count, 0) for count in free.values()), self._spec.most)
        room = Room(self._wanted, most, bool(free.keys() - used))
        if room != self._room and (leader := self._ranks.leader) is not None:
            self._ranks.tell([leader], room)
            self._room = room
