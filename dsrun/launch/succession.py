"""Decides which rank runs a service's coordinator. With one process deciding, there are never two.

A *rank* is one of the service's numbered processes. The one that runs the coordinator is the
*leader*, and the others *follow* it. A leader *resigns* when it is told to end. A new leader first
*takes calls*, so that the others can register, and then *publishes* its config, from which trainers
learn its address.

A rank is appointed only once its predecessor has ended, or has been silent for so long that the
watchdog on its host has ended it.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from dsrun import logs
from dsrun.config import ownership
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.launch.ranks import Departure, Ranks
from dsrun.logs import LOGGER
from dsrun.net.messages import Message
from dsrun.net.messages.launch import Answered, Follow, Lead, Leading, Resigning

_RESIGN_S = 5.0  # A leader that has resigned is killed if it takes longer than this to end.


class Succession:
    """Replaces a lost leader with another rank, and tells the others to follow that one.

    It acts through the callbacks that it adds to `ranks`.
    """

    def __init__(self, ranks: Ranks, path: Path, timeout_s: float, *, is_elastic: bool) -> None:
        """`path` is the config file's. An elastic service that has no rank left waits for one."""
        self._ranks, self._path = ranks, path
        self._timeout_s, self._is_elastic = timeout_s, is_elastic
        self.published: TfDataServiceConfig | None = None  # The latest that trainers may have.
        # The latest leader's config. It stays empty in a service whose coordinator can't move.
        self._config: dict[str, Any] = {}
        self._following: set[int] = set(range(ranks.size))  # The ranks that have that config.
        self._has_published = True  # The leader has published its config, or is the first.
        self._takes_calls = True  # False from an appointment until that rank reports Leading.
        self._is_resigning = False
        # By this time a new leader must take calls, and one that resigns must have ended.
        self._deadline_s: float | None = None
        self._vacant_since_s: float | None = None
        ranks.is_leader_replaceable = self._is_replaceable
        ranks.on_report.append(self._take_report)
        ranks.on_step.append(self._step)

    def _is_replaceable(self, returncode: int) -> bool:
        """Whether another rank may take over from a leader that has ended with this return code.

        A negative code means that it was killed or lost. A leader that exits by itself has ended
        the service on purpose, unless it has resigned or had not yet finished taking over.
        """
        is_accident = returncode < 0 or self._is_resigning or not self._has_published
        return bool(self._config) and is_accident and (self._is_elastic or bool(self._followers()))

    def _followers(self) -> set[int]:
        """The live ranks, other than the leader, that are not on their way out."""
        return self._ranks.staying() - {self._ranks.leader}

    def _take_report(self, rank: int, report: Message) -> None:
        """Keep the leader's latest config, and tell a leader that resigns whether it has a
        successor.
        """
        ranks = self._ranks
        if rank != ranks.leader:
            return
        if isinstance(report, Leading) and report.config.get("may_move"):
            self._config, self._takes_calls = report.config, True
            if not self._is_resigning:  # From here on, the coordinator has deadlines of its own.
                self._deadline_s = None
            if report.is_published:
                self._has_published = True
                self.published = TfDataServiceConfig.from_dict(report.config)
                # The new leader's host may not see the launcher's file, so that is updated here.
                ownership.refresh(self._path, self.published)
        elif isinstance(report, Resigning):
            goes_on = ranks.is_steerable and (self._is_elastic or bool(self._followers()))
            ranks.tell([rank], Answered(goes_on))
            if goes_on:
                record = ranks.records[rank]
                record.departure = record.departure or Departure.RESIGNED
                self._is_resigning, self._deadline_s = True, ranks.clock_s + _RESIGN_S

    def _step(self) -> None:
        """Fill a vacancy, kill a leader that is overdue, and send new ranks to the leader."""
        ranks = self._ranks
        if (leader := ranks.leader) is None:
            return self._fill_vacancy()
        if self._deadline_s is not None and ranks.clock_s > self._deadline_s:
            self._deadline_s = None
            ranks.kill(leader)
        self._following &= ranks.live()
        if (
            self._takes_calls
            and not self._is_resigning
            and (new := self._followers() - self._following)
        ):
            ranks.tell(new, Follow(self._config))
            self._following |= new

    def _fill_vacancy(self) -> None:
        """Appoint a leader, or let the service fail if none can be had within the timeout."""
        ranks = self._ranks
        if self._vacant_since_s is None:
            self._vacant_since_s = ranks.clock_s
        if candidates := self._followers() & ranks.responsive():
            # Prefer a rank that has finished importing its framework, and then the lowest.
            rank = min(candidates & ranks.with_framework() or candidates)
            LOGGER.info(
                "the coordinator moves to %s", ranks.name(rank), extra=logs.event("moving", to=rank)
            )
            ranks.appoint(rank)
            ranks.tell([rank], Lead(self._config))
            self._following, self._vacant_since_s = set(), None
            self._has_published = self._takes_calls = self._is_resigning = False
            self._deadline_s = ranks.clock_s + self._timeout_s / 2
        elif (
            not (self._is_elastic or self._followers())
            or ranks.clock_s - self._vacant_since_s > self._timeout_s
        ):
            ranks.give_up()
