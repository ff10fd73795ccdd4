"""The ranks of `dsrun compute`, to which the launcher can give orders and add more."""

from __future__ import annotations

import collections
import json
import subprocess
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Protocol

from dsrun import logs
from dsrun.errors import ConfigError
from dsrun.launch.command_lines import Start
from dsrun.launch.layout import LaunchPlan
from dsrun.launch.node.frames import Frame
from dsrun.launch.output import Output
from dsrun.launch.rank_group import RankFailure
from dsrun.launch.sealed_orders import SealedOrders
from dsrun.launch.service_ranks import Loss, LossRecords, ServiceRanks
from dsrun.net import messages
from dsrun.net.messages import Message, launch
from dsrun.net.messages.launch import (
    Follow,
    Joined,
    KillRank,
    Lead,
    Leave,
    RankOrder,
    StartRank,
    Stopping,
    TellRanks,
)
from dsrun.process.signals import HEARTBEAT_S, SignalPipe

_RESPONSIVE_HEARTBEATS = 2


class Steerer(Protocol):
    """Hears the ranks' reports, and acts once the service is ready."""

    def take(self, rank: int, report: Message) -> None: ...
    def step(self) -> None: ...


class SteeredRanks(ServiceRanks):
    """`is_replaceable` says whether the leader's end, with a return code, leaves a vacancy to fill.

    Otherwise it ends the service.
    """

    def __init__(self, layout: LaunchPlan, output: Output, reports: LossRecords) -> None:
        super().__init__(layout, output, leader=0, reports=reports)
        self.steerers: list[Steerer] = []
        self.is_replaceable: Callable[[int], bool] = lambda returncode: False
        self.vacancy: RankFailure | None = None  # What became of the last leader, until a new one.
        self.dismissed: set[int] = set()
        self.leaving: set[int] = set()  # Those, and a leader that has resigned.
        self.loaded: set[int] = set()  # That have registered, and have their framework.
        self.is_ending = False
        # Until a new host's first rank has started, its login shell might read them as its script.
        self._unsent: weakref.WeakKeyDictionary[Start, list[Message]] = weakref.WeakKeyDictionary()
        self._unread: dict[int, bytes] = collections.defaultdict(bytes)
        self._sealed = SealedOrders(
            lambda rank, order: self._send(self._places[rank], TellRanks([rank], order))
        )

    @property
    def leader(self) -> int | None:
        return None if self.vacancy else self._leader

    @property
    def clock_s(self) -> float:
        """It stands still while the launcher is suspended."""
        return self._heartbeat * HEARTBEAT_S

    @property
    def finished(self) -> bool:
        return not self.vacancy and (self._leader in self._ended or not self.running)

    @property
    def is_steering(self) -> bool:
        is_over = self._stopping or self.is_ending or self.failure or self.finished
        return self._serving and not is_over

    def live(self) -> set[int]:
        return self._places.keys() - self._ended

    def responsive(self) -> set[int]:
        return self.live() & self._started - self._silent_for(_RESPONSIVE_HEARTBEATS)

    def appoint(self, rank: int) -> None:
        self._leader, self.vacancy = rank, None

    def give_up(self) -> None:
        self.failure = self.failure or self.vacancy

    def pump(self, signals: SignalPipe, deadline: float | None) -> None:
        super().pump(signals, deadline)
        if self.is_steering:
            for steerer in self.steerers:
                steerer.step()

    def tell(self, ranks: Iterable[int], order: RankOrder) -> None:
        by_host: dict[Start, list[int]] = {}
        for rank in ranks:
            if isinstance(order, (Lead, Follow)):
                self._sealed.tell(rank, order)
            else:
                by_host.setdefault(self._places[rank], []).append(rank)
        for start, own in by_host.items():
            self._send(start, TellRanks(own, order))

    def dismiss(self, rank: int, *, is_patient: bool = False) -> None:
        self.dismissed.add(rank)
        self.leaving.add(rank)
        self.tell([rank], Leave(is_patient))

    def kill(self, rank: int) -> None:
        self._send(self._places[rank], KillRank(rank))

    def _take(self, frame: Frame, start: Start) -> None:
        super()._take(frame, start)
        if frame.kind == "start":
            for order in self._unsent.pop(start, []):
                self._send(start, order)

    def _send(self, start: Start, order: Message) -> None:
        if start in self._unsent:
            return self._unsent[start].append(order)
        for other, watched in self._processes:
            if other is start:
                watched.write(messages.encode(order) + b"\n")

    def add_beside(
        self, neighbour: int, rank: int, command: Sequence[str], within_s: float
    ) -> None:
        """Under the same host supervisor, whose fork servers have their imports behind them."""
        self._expect(rank, self._places[neighbour], self._hosts.get(neighbour), within_s)
        self._send(self._places[neighbour], StartRank(rank, json.dumps(list(command))))

    def add_host(
        self, name: str, start: Start, environ: Mapping[str, str], within_s: float
    ) -> None:
        assert start.group
        self._launch(start, environ, subprocess.PIPE)
        self._unsent[start] = []
        self._expect(start.group[0], start, name, within_s)

    def _expect(self, rank: int, start: Start, host: str | None, within_s: float) -> None:
        for earlier in (
            self._ended,
            self._started,
            self.leaving,
            self.dismissed,
            self.loaded,
            self._reports.warned_of,
        ):
            earlier.discard(rank)
        self._reports.last_words.pop(rank, None)
        self._sealed.forget(rank)
        self._places[rank] = start
        self._heard[rank] = self._heartbeat + round(within_s / HEARTBEAT_S)
        self._hosts.pop(rank, None)
        self._hosts |= {rank: host} if host else {}
        try:
            self._output.add_rank(rank)
        except ConfigError as error:
            logs.LOGGER.warning("%s", error)

    @property
    def all_started(self) -> bool:
        return self._serving or super().all_started

    def _take_report(self, rank: int, piece: bytes) -> None:
        *lines, self._unread[rank] = (self._unread[rank] + piece).split(b"\n")
        for line in lines if rank not in self._ended else ():
            report = messages.one_of(messages.parse(line), *launch.REPORTS)
            self._sealed.take(rank, report)
            if isinstance(report, Joined):
                self.loaded.add(rank)
            self.is_ending |= isinstance(report, Stopping) and rank == self.leader
            for steerer in self.steerers:
                steerer.take(rank, report)

    def _fail(self, ranks: Collection[int], failure: RankFailure) -> None:
        may_go_on = self._serving and not (self._stopping or self.is_ending)
        if may_go_on and self.leader in ranks and self.is_replaceable(failure.returncode):
            self.vacancy = failure
        if (
            failure.returncode > 1
            and set(ranks) <= self.leaving
            and (self.vacancy or self.leader not in ranks)
        ):
            return logs.LOGGER.debug("%s", failure.message)
        super()._fail(ranks, failure)

    def _is_fatal(self, loss: Loss) -> bool:
        return self.leader in loss.ranks

    def _note_clean_end(self, rank: int) -> None:
        if rank == self.leader and self._serving and not self.is_ending and self.is_replaceable(0):
            self.vacancy = RankFailure(-1, f"{self.name(rank)} left before it had taken over")
