"""Decides which rank runs the coordinator. With one process deciding, there are never two.

A rank is appointed only once its predecessor has ended, or has been silent for longer than its own
watchdog waits.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from dsrun import logs
from dsrun.config import ownership
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.launch.steered_ranks import SteeredRanks
from dsrun.logs import LOGGER
from dsrun.net.messages import Message
from dsrun.net.messages.launch import Answered, Follow, Lead, Leading, Resigning

_RESIGN_S = 5.0


class Succession:
    """Fills each vacancy with the lowest rank that is ready, and sends the others to it."""

    def __init__(
        self, ranks: SteeredRanks, path: Path, timeout_s: float, *, is_elastic: bool
    ) -> None:
        """One that `is_elastic` may get a new rank while it has none."""
        self._ranks, self._path = ranks, path
        self._timeout_s, self._is_elastic = timeout_s, is_elastic
        self.published: TfDataServiceConfig | None = None  # The latest that trainers may have.
        self._config: dict[str, Any] = {}
        self._following: set[int] = set(range(ranks.size))  # That know the present config.
        self._is_in_office = True  # The leader has published its config, or is the first.
        self._takes_calls = True
        self._is_resigning = False
        self._deadline_s: float | None = None  # For the leader to take calls, or to go.
        self._vacant_since_s: float | None = None
        ranks.is_replaceable = self._is_replaceable
        ranks.steerers.append(self)

    def _is_replaceable(self, returncode: int) -> bool:
        """A leader that exits by itself has ended the service, unless it has resigned."""
        is_accident = returncode < 0 or self._is_resigning or not self._is_in_office
        return bool(self._config) and is_accident and (self._is_elastic or bool(self._others()))

    def _others(self) -> set[int]:
        return self._ranks.live() - self._ranks.leaving - {self._ranks.leader}

    def take(self, rank: int, report: Message) -> None:
        ranks = self._ranks
        if rank != ranks.leader:
            return
        if isinstance(report, Leading) and report.config.get("may_move"):
            self._config, self._takes_calls = report.config, True
            if not self._is_resigning:  # From here on, the coordinator has deadlines of its own.
                self._deadline_s = None
            if report.is_published:
                self._is_in_office = True
                self.published = TfDataServiceConfig.from_dict(report.config)
                ownership.refresh(self._path, self.published)
        elif isinstance(report, Resigning):
            goes_on = ranks.is_steering and (self._is_elastic or bool(self._others()))
            ranks.tell([rank], Answered(goes_on))
            if goes_on:
                ranks.leaving.add(rank)
                self._is_resigning, self._deadline_s = True, ranks.clock_s + _RESIGN_S

    def step(self) -> None:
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
            and (new := self._others() - self._following)
        ):
            ranks.tell(new, Follow(self._config))
            self._following |= new

    def _fill_vacancy(self) -> None:
        ranks = self._ranks
        if self._vacant_since_s is None:
            self._vacant_since_s = ranks.clock_s
        if candidates := self._others() & ranks.responsive():
            rank = min(candidates, key=lambda each: (each not in ranks.loaded, each))
            LOGGER.info(
                "the coordinator moves to %s", ranks.name(rank), extra=logs.event("moving", to=rank)
            )
            ranks.appoint(rank)
            ranks.tell([rank], Lead(self._config))
            self._following, self._vacant_since_s = set(), None
            self._is_in_office = self._takes_calls = self._is_resigning = False
            self._deadline_s = ranks.clock_s + self._timeout_s / 2
        elif (
            not (self._is_elastic or self._others())
            or ranks.clock_s - self._vacant_since_s > self._timeout_s
        ):
            ranks.give_up()
