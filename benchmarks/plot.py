"""Draws the rates beside their peers', and a trainer's idle share by the number of workers."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.results import Result

_COLOURS = {"dsrun": "#1f6fb2", "local": "#8a8a8a", "stock": "#d9a441", "torch": "#c8553d",
            "Ray Data": "#4f9d69", "Grain": "#8e6bb0"}  # fmt: skip
_RATES = ("JPEG", "DataLoader, Pillow", "JPEG, cached", "60,000 rows in memory",
          "batches of 32 token rows, of open shape", "19 MB float batches")  # fmt: skip


def draw(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 7), dpi=100, layout="constrained")
    cells = figure.subplot_mosaic(
        [_RATES[:2], _RATES[2:4], _RATES[4:], ["idle"] * 2], height_ratios=[1, 1, 1, 2]
    )
    for name, axes in cells.items():
        rows = [
            each for each in results if each.name == name or name == each.name.split()[0] == "idle"
        ]
        axes.spines[["top", "right"]].set_visible(False)
        if rows:
            (_idle if name == "idle" else _rates)(axes, rows)
        axes.set_visible(bool(rows))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def _rates(axes: Any, rows: Sequence[Result]) -> None:
    sides = {"dsrun": rows[0].ours} | {row.peer_name: row.peer for row in rows}
    colours = [_COLOURS.get(side, "#c4c4c4") for side in sides]
    bars = axes.barh(list(sides), list(map(statistics.median, sides.values())), color=colours)
    axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=8)
    axes.set_title(f"{rows[0].name} ({rows[0].unit})", loc="left", fontsize=10)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_xticks([])


def _idle(axes: Any, rows: Sequence[Result]) -> None:
    lines: dict[str, dict[int, float]] = {}
    for row in rows:
        workers = int(row.name.split()[-2])
        for side, shares in ("dsrun", row.ours), (row.peer_name, row.peer):
            lines.setdefault(side, {})[workers] = statistics.median(shares)
    for side, points in lines.items():
        if side == "torch":
            axes.axhline(
                *points.values(), color=_COLOURS[side], ls="--", label="torch, 2 local workers"
            )
        else:
            axes.plot(list(points), list(points.values()), "o-", color=_COLOURS[side], label=side)
    title = "A trainer's idle time (%), where its step and its samples are simulated by waits"
    axes.set_title(title, loc="left", fontsize=10)
    axes.set(xlabel="workers", ylim=(0, 100))
    axes.legend(fontsize=8)
