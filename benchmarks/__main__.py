"""Measures each workload and its peer in turns, and prints medians and ratios."""

from __future__ import annotations

import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence

import click
import tensorflow as tf

from benchmarks import peers, sharing, timing, workloads


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    unit: str
    pipeline: Callable[[], tf.data.Dataset]
    measure: Callable[[tf.data.Dataset], float]
    target: str
    is_met: Callable[[float, float], bool]  # Of dsrun's figure and the stock one.


ROWS = [
    Row(
        "60,000 rows in memory",
        "rows/s",
        workloads.rows_in_memory,
        lambda d: 128 * timing.elements_per_s(d, workloads.check_rows),
        "20x",
        lambda ours, stock: ours >= 20 * stock,
    ),
    Row(
        "19 MB float batches",
        "MB/s",
        workloads.large_batches,
        lambda d: workloads.BATCH_BYTES / 1e6 * timing.elements_per_s(d, workloads.check_batch),
        "1.7x",
        lambda ours, stock: ours >= 1.7 * stock,
    ),
    Row(
        "an epoch of 10 elements",
        "ms",
        workloads.ten_elements,
        lambda d: 1000 * timing.epoch_s(d, list(range(10))),
        "200 ms",
        lambda ours, _: ours <= 200,
    ),
]


def _summary(figures: list[float]) -> str:
    digits = 2 if max(figures) < 10 else 0
    median, low, high = (f"{f(figures):,.{digits}f}" for f in (statistics.median, min, max))
    return f"{median} ({low} to {high})"


def _compare(
    name: str,
    sides: Sequence[Callable[[], float]],
    rounds: int,
    target: str,
    is_met: Callable[[float, float], bool],
) -> bool:
    figures, peer = map(list, zip(*([side() for side in sides] for _ in range(rounds))))
    medians = statistics.median(figures), statistics.median(peer)
    met = is_met(*medians)
    click.echo(
        f"| {name} | {_summary(figures)} | {_summary(peer)} | {medians[0] / medians[1]:.2f} "
        f"| {target}: {'met' if met else 'MISSED'} |"
    )
    return met


def _against_stock(rounds: int) -> Iterator[bool]:
    with peers.ours() as send_ours, peers.stock() as send_stock:
        click.echo("| workload | dsrun | stock | ratio | target |\n" + "| --- " * 5 + "|")
        for row in ROWS:
            sent = send_ours(row.pipeline()), send_stock(row.pipeline())
            sides = [functools.partial(row.measure, dataset) for dataset in sent]
            yield _compare(f"{row.name}, {row.unit}", sides, rounds, row.target, row.is_met)


def _four_against_one(rounds: int) -> Iterator[bool]:
    click.echo("| cost to the workers | four | one | ratio | target |\n" + "| --- " * 5 + "|")
    for name, measure, most in [
        ("sweep trainers, CPU ms an image", sharing.sweep_cpu_ms, 1.4),
        ("dds ranks, MB of memory", sharing.dds_memory_mb, 1.3),
    ]:
        sides = [functools.partial(measure, count) for count in (4, 1)]
        yield _compare(name, sides, rounds, f"{most}x", lambda a, b, most=most: a <= most * b)


_TABLES = {"stock": _against_stock, "sharing": _four_against_one}


@click.command()
@click.option("--rounds", default=3, show_default=True, help="Measurements of each side.")
@click.argument("tables", nargs=-1, type=click.Choice(list(_TABLES)))
def main(rounds: int, tables: tuple[str, ...]) -> None:
    """Measure all tables, or those named. Exits 1 where a target is missed."""
    met = [met for table in tables or _TABLES for met in _TABLES[table](rounds)]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
