"""The hosts that an elastic service may use: listed, checked, and not cooling down."""

from __future__ import annotations

import dataclasses
import functools
import queue
from collections.abc import Callable, Iterable, Mapping, Sequence

from dsrun import logs
from dsrun.launch.host_list import Host
from dsrun.launch.hosts.reports import HostReport
from dsrun.logs import LOGGER
from dsrun.process import threads

_FORGIVEN_S = 600.0


@dataclasses.dataclass
class _Standing:
    """One host's record. It has a `report` while it is known to work."""

    report: HostReport | None = None
    is_being_checked: bool = False
    failures: int = 0
    retry_at_s: float = 0.0


class HostPool:
    """Checks each host when it appears, and again after its cool-down, which doubles each time."""

    def __init__(
        self,
        known: Sequence[HostReport],
        cooldown_s: tuple[float, float],
        check: Callable[[Sequence[str]], Iterable[HostReport]],
    ) -> None:
        """`known` are in use already. `check` is slow, and is called in a thread."""
        self.slots: dict[str, int] = {}  # Of the listed hosts.
        self._standings = {report.name: _Standing(report) for report in known}
        self._cooldown_s, self._check = cooldown_s, check
        self._checked: queue.SimpleQueue[HostReport] = queue.SimpleQueue()

    def usable(self) -> Mapping[str, HostReport]:
        return {name: report for name in self.slots if (report := self._standings[name].report)}

    def update(self, listed: Sequence[Host], now_s: float) -> None:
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
        for name, standing in list(self._standings.items()):
            if name not in self.slots and not standing.is_being_checked:
                standing.report = None
                if not standing.failures or now_s > standing.retry_at_s + _FORGIVEN_S:
                    del self._standings[name]
        for _ in range(self._checked.qsize()):
            self._take(self._checked.get(), now_s)
        due = []
        for name in self.slots:
            standing = self._standings.setdefault(name, _Standing())
            if not (standing.report or standing.is_being_checked) and now_s >= standing.retry_at_s:
                standing.is_being_checked = True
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

    def _take(self, report: HostReport, now_s: float) -> None:
        standing = self._standings[report.name]
        standing.is_being_checked = False
        if report.problem:
            wait_s = self._cool_down(standing, now_s)
            LOGGER.warning(
                "Can't use %s: %s. It is tried again in %g s.",
                report.name,
                report.problem.rstrip("."),
                wait_s,
            )
        else:
            standing.report = report

    def note_loss(self, name: str, now_s: float) -> None:
        """The ranks that a host loses in one cool-down count as one failure."""
        if (standing := self._standings.get(name)) and standing.report:
            wait_s = self._cool_down(standing, now_s)
            event = logs.event("cooldown", cooling=name, seconds=wait_s)
            LOGGER.info(
                "%s has lost a rank, and gets no new one for %g s", name, wait_s, extra=event
            )

    def _cool_down(self, standing: _Standing, now_s: float) -> float:
        least_s, most_s = self._cooldown_s
        failures = standing.failures * (now_s < standing.retry_at_s + _FORGIVEN_S)
        wait_s = min(least_s * 2 ** min(failures, 32), most_s)
        standing.report, standing.failures, standing.retry_at_s = None, failures + 1, now_s + wait_s
        return wait_s
