"""A measured row, and how rows are printed and stored."""

from __future__ import annotations

import dataclasses
import json
import os
import platform
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

_T = TypeVar("_T")

HEADING = "| workload | dsrun | peer | ratio | target |\n" + "| --- " * 5 + "|"


@dataclasses.dataclass(frozen=True)
class Result:
    """The ratio of the medians should be `at_least` or `at_most` a figure."""

    name: str
    unit: str
    ours: Sequence[float]
    peer_name: str
    peer: Sequence[float]
    at_least: float | None = None
    at_most: float | None = None
    moonshot: float | None = None

    @property
    def ratio(self) -> float:
        return statistics.median(self.ours) / statistics.median(self.peer)

    def reaches(self, goal: float) -> bool:
        return self.ratio <= goal if self.at_most else self.ratio >= goal

    @property
    def is_met(self) -> bool:
        return self.reaches(self.at_least or self.at_most or 0)

    def line(self) -> str:
        bound = "at most" if self.at_most else "at least"
        goals = {"": self.at_least or self.at_most, "moonshot, ": self.moonshot}
        verdicts = "; ".join(
            f"{kind}{bound} {goal:g}: {'met' if self.reaches(goal) else 'missed'}"
            for kind, goal in goals.items()
            if goal
        )
        return (
            f"| {self.name} ({self.unit}) | {summary(self.ours)} "
            f"| {self.peer_name}: {summary(self.peer)} | {self.ratio:.3g} | {verdicts} |"
        )


def in_turns(sides: Mapping[str, Callable[[], _T]], rounds: int) -> dict[str, list[_T]]:
    """Each side once in each round, so that a change in the machine's speed touches them alike."""
    measured = [{name: side() for name, side in sides.items()} for _ in range(rounds)]
    return {name: [figures[name] for figures in measured] for name in sides}


def summary(figures: Sequence[float]) -> str:
    digits = 2 if max(figures) < 10 else 1 if max(figures) < 100 else 0
    median, low, high = (f"{f(figures):,.{digits}f}" for f in (statistics.median, min, max))
    return median if low == high else f"{median} ({low} to {high})"


def store(results: Sequence[Result], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rows = [{**dataclasses.asdict(r), "ratio": r.ratio, "met": r.is_met} for r in results]
    machine = {"cores": len(os.sched_getaffinity(0)), "python": platform.python_version()}
    (folder / "results.json").write_text(json.dumps({**machine, "rows": rows}, indent=1) + "\n")
