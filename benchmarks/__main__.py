"""Measures each workload and its peers in turns, and writes a table, JSON and a plot."""

from __future__ import annotations

import importlib
import os
from pathlib import Path

import click

from benchmarks import plot, results

# Each is a module whose `measure(rounds)` yields results.
_TABLES = ("speed", "defaults", "overheads", "caches", "order", "exactness", "growth",
           "sharing", "faults", "loaders", "offload", "fallback", "datasets", "feeding",
           "feed", "advice", "elastic", "links", "narrowing", "safety", "launch",
           "sync")  # fmt: skip
_IN_NAMESPACES = ("fallback", "links", "narrowing", "safety", "launch", "sync")


@click.command()
@click.option("--rounds", default=3, show_default=True, help="Measurements of each side.")
@click.option("--output", type=Path, default="build/bench", show_default=True, help="A folder.")
@click.argument("tables", nargs=-1, type=click.Choice(_TABLES))
def main(rounds: int, output: Path, tables: tuple[str, ...]) -> None:
    """Measure all tables, or those named. Exits 1 where a target is missed or was not measured."""
    measured, is_whole = [], True
    click.echo(results.HEADING)
    for table in tables or _TABLES:
        if table in _IN_NAMESPACES and os.geteuid():
            click.echo(f"Not measured: {table} makes network namespaces, as root.", err=True)
            is_whole = False
            continue
        for result in importlib.import_module(f"benchmarks.{table}").measure(rounds):
            measured.append(result)
            click.echo(result.line())
            results.store(measured, output)
    plot.draw(measured, output / "results.png")
    raise SystemExit(not is_whole or not all(result.is_met for result in measured))


if __name__ == "__main__":
    main()
