"""A measured row, and how rows are printed, stored and drawn."""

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
    is_moonshot: bool = False

    @property
    def ratio(self) -> float:
        return statistics.median(self.ours) / statistics.median(self.peer)

    @property
    def margin(self) -> float:
        """1 at the target, and more beyond it."""
        return self.ratio / self.at_least if self.at_least else (self.at_most or 0) / self.ratio

    def line(self) -> str:
        target = f"at least {self.at_least:g}" if self.at_least else f"at most {self.at_most:g}"
        verdict = "met" if self.margin >= 1 else "missed"
        return (
            f"| {self.name} ({self.unit}) | {summary(self.ours)} "
            f"| {self.peer_name}: {summary(self.peer)} | {self.ratio:.3g} "
            f"| {'moonshot, ' * self.is_moonshot}{target}: {verdict} |"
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
    rows = [{**dataclasses.asdict(r), "ratio": r.ratio, "met": r.margin >= 1} for r in results]
    machine = {"cores": len(os.sched_getaffinity(0)), "python": platform.python_version()}
    (folder / "results.json").write_text(json.dumps({**machine, "rows": rows}, indent=1) + "\n")
    draw(results, folder / "results.png")


def draw(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    figure = Figure(figsize=(9, 1.4 + 0.27 * len(results)), dpi=100, layout="constrained")
    axes = figure.subplots()
    colours = {"target": "#1f6fb2", "moonshot": "#a9c7e0"}
    for place, result in enumerate(results):
        colour = colours["moonshot" if result.is_moonshot else "target"]
        axes.barh(place, result.margin - 1, left=1, color=colour, height=0.7)
        axes.annotate(
            f"{result.ratio:.3g}x",
            (max(result.margin, 1), place),
            (4, 0),
            textcoords="offset points",
            va="center",
            fontsize=8,
        )
    axes.set_yticks(range(len(results)), [f"{r.name} / {r.peer_name}" for r in results], fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlim(
        min(0.5, *(r.margin / 1.2 for r in results)), 1.6 * max(r.margin for r in results)
    )
    axes.set_ylim(len(results) - 0.4, -0.6)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("margin (right of 1: met); labels give the ratio to the peer")
    axes.legend(handles=[Patch(color=c, label=name) for name, c in colours.items()], fontsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
