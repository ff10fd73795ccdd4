"""`dsrun doctor`: check the hosts."""

from __future__ import annotations

import click

from dsrun.cli.launching import read_launch_options
from dsrun.cli.table import format_table

_COLUMNS = ("kernel", "python", "dsrun", "tensorflow", "torch", "mpi", "link", "addresses")


@click.command()
@click.pass_context
def doctor(context: click.Context) -> int:
    """Check the hosts as a launch does, and start nothing.

    Prints each host's versions, the speed of its link to here, and what is wrong with it.
    Exits with 1 if anything is.
    """
    from dsrun.launch.diagnosis import examine

    spec = read_launch_options(context)
    if spec.dry_run:
        raise click.UsageError("--dry-run does not apply to 'doctor'")
    host_reports = examine(spec)
    rows = [["HOST", *map(str.upper, _COLUMNS), "RESULT"]]
    for report in host_reports:
        cells = [report.answer.get(column) or "-" for column in _COLUMNS]
        rows.append([report.name, *cells, report.problem or "ok"])
    click.echo(format_table(rows))
    return int(any(report.problem for report in host_reports))
