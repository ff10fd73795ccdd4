"""Runs each workload on dsrun and on the stock service in turns, and prints medians and ratios."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Callable

import click
import tensorflow as tf

from benchmarks import peers, timing, workloads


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
    return f"{statistics.median(figures):,.0f} ({min(figures):,.0f} to {max(figures):,.0f})"


@click.command()
@click.option("--rounds", default=5, show_default=True, help="Measurements of each side.")
def main(rounds: int) -> None:
    """Compare dsrun with the stock distribute() call. Exits 1 where a target is missed."""
    missed = False
    with peers.ours() as send_ours, peers.stock() as send_stock:
        click.echo("| workload | dsrun | stock | ratio | target |\n| --- | --- | --- | --- | --- |")
        for row in ROWS:
            sides = send_ours(row.pipeline()), send_stock(row.pipeline())
            ours, stock = map(list, zip(*([row.measure(d) for d in sides] for _ in range(rounds))))
            medians = statistics.median(ours), statistics.median(stock)
            met = row.is_met(*medians)
            missed |= not met
            click.echo(
                f"| {row.name}, {row.unit} | {_summary(ours)} | {_summary(stock)} "
                f"| {medians[0] / medians[1]:.2f} | {row.target}: {'met' if met else 'MISSED'} |"
            )
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
