"""Draws a service's status with rich, in tables that fit the terminal.

The `Report` comes from the service's coordinator. It lists the dispatchers, workers, trainers and
caches, and has a *verdict*: one sentence on whether the trainers wait for data, and why. All text
goes through `plain`, so none of it is read as markup.
"""

from __future__ import annotations

import dataclasses
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from rich.cells import cell_len
from rich.console import Console, Group, JustifyMethod, RenderableType
from rich.table import Table
from rich.text import Text

from dsrun.net.messages.status import (
    CacheStats,
    DispatcherStats,
    Report,
    ServerInfo,
    TrainerStats,
    WorkerStats,
    describe_loader,
)

_E = TypeVar("_E")

_NOTES_SHOWN = 3  # Of each kind.
_FAILURE_LINES = 4
_VERDICT_STYLES = {"fed": "green", "workers": "yellow", "network": "yellow", "trainer": "yellow"}
_STATE_STYLES = {"up": "green", "reading": "green", "failed": "red", "lost": "red", "left": "dim"}


_GAP = 2  # Spaces between two columns.
_LEAST_NAME = 9  # No elastic column is shortened to less than this.
_UNKNOWN = "-"


@dataclasses.dataclass(frozen=True)
class Column:
    """A table's column. For lack of room, elastic ones are shortened and optional ones dropped."""

    title: str
    align: JustifyMethod = "left"
    is_elastic: bool = False
    is_optional: bool = False


_HOST = Column("HOST", is_elastic=True)
_PLACE = [_HOST, Column("ADDRESS", is_optional=True), Column("STATE")]
_USE = [Column("CPU", "right"), Column("MEMORY", "right")]
_RATES = [Column("ELEM/S", "right"), Column("MB/S", "right")]
_RESTARTS = Column("RESTARTS", "right")


def new_console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


def render(
    report: Report, width: int, most_rows: int | None = None, history: Sequence[Text] = ()
) -> RenderableType:
    """Draw the whole report, with `history` above the verdict.

    With `most_rows`, a table shows only that many: those that most need a look.
    """
    workers, trainers = report.workers, report.trainers
    up = sum(worker.state == "up" for worker in workers)
    title = f"Service {report.service_id} is {report.state}: {up} of {len(workers)} workers up"
    title += f", {len(trainers)} trainer(s)"
    if not report.encrypted:
        title += ", plain batches"
    parts: list[RenderableType] = [plain(title, "bold")]
    if report.dispatchers:
        parts += [Text(), *_dispatchers(report.dispatchers, width, most_rows)]
    if workers:
        parts += [Text(), *_workers(workers, width, most_rows)]
    if trainers:
        parts += [Text(), *_trainers(trainers, width, most_rows)]
    if report.caches:
        parts += [Text(), *_caches(report.caches, width, most_rows)]
    if notes := _notes(report, _NOTES_SHOWN if most_rows is None else 1, most_rows is None):
        parts += [Text(), *notes]
    if history:
        parts += [Text(), *history]
    return Group(*parts, Text(), verdict_line(report))


def verdict_line(report: Report) -> Text:
    verdict = report.verdict
    return plain(verdict.text, f"bold {_VERDICT_STYLES.get(verdict.kind, '')}")


def total(figures: Iterable[float | None]) -> float | None:
    """The sum of the figures that are known, or None if none is."""
    known = [figure for figure in figures if figure is not None]
    return sum(known) if known else None


def _chosen(
    entries: Sequence[_E], most: int | None, urgency: Callable[[_E], tuple[float, ...]]
) -> list[_E]:
    """The `most` entries with the lowest `urgency` keys, in their original order."""
    picked = sorted(range(len(entries)), key=lambda index: urgency(entries[index]))[:most]
    return [entries[index] for index in sorted(picked)]


def _server_urgency(server: ServerInfo) -> tuple[bool, bool, int]:
    """A sort key that puts servers in trouble first, then those that are up, then those that left.

    Within each kind, those with the most restarts come first.
    """
    return server.state == "left", server.state == "up", -server.restarts


def _left_out(entries: Sequence[object], shown: Sequence[object]) -> list[Text]:
    """A line that says how many entries are not shown, if any."""
    more = len(entries) - len(shown)
    return [plain(f"and {more} more", "dim")] if more else []


def _state(entry: ServerInfo | TrainerStats) -> Text:
    return plain(entry.state, _STATE_STYLES.get(entry.state, "yellow"))


def _server(entry: DispatcherStats | WorkerStats) -> list[Text | str]:
    return [entry.host, entry.address, _state(entry), *_use(entry.cpu_cores, entry.memory_bytes)]


def _use(cpu_cores: float | None, memory_bytes: float | None) -> list[str]:
    return [percent(cpu_cores), size(memory_bytes)]


def _rates(*entries: WorkerStats | TrainerStats) -> list[str]:
    """The cells for elements and megabytes a second, summed over the entries."""
    in_bytes = total(entry.bytes_per_s for entry in entries)
    return [
        amount(total(entry.elements_per_s for entry in entries)),
        amount(in_bytes and in_bytes / 1e6),
    ]


def _dispatchers(
    entries: Sequence[DispatcherStats], width: int, most: int | None
) -> list[RenderableType]:
    shown = _chosen(entries, most, _server_urgency)
    rows: list[list[Text | str]]
    rows = [[str(e.index), *_server(e), str(e.restarts)] for e in shown]
    columns = [Column("DISP"), *_PLACE, *_USE, _RESTARTS]
    return [fitted(columns, rows, width), *_left_out(entries, shown)]


def _workers(entries: Sequence[WorkerStats], width: int, most: int | None) -> list[RenderableType]:
    """The workers' table. Its last row has the totals of all workers, shown or not."""
    shown = _chosen(entries, most, _server_urgency)
    rows: list[list[Text | str]]
    rows = [[str(e.rank), *_server(e), *_rates(e), str(e.restarts)] for e in shown]
    if len(entries) > 1:
        use = _use(total(e.cpu_cores for e in entries), total(e.memory_bytes for e in entries))
        restarts = sum(entry.restarts for entry in entries)
        rows.append(["all", "", "", "", *use, *_rates(*entries), str(restarts)])
    columns = [Column("WORKER"), *_PLACE, *_USE, *_RATES, _RESTARTS]
    parts = [fitted(columns, rows, width), *_left_out(entries, shown)]
    if not all(entry.counted for entry in entries):
        parts.append(plain("- TensorFlow's own server sends this data, and counts nothing.", "dim"))
    return parts


def _trainers(
    entries: Sequence[TrainerStats], width: int, most: int | None
) -> list[RenderableType]:
    """The trainers' table, for which those that wait most are chosen, with notes below it."""
    shown = _chosen(entries, most, lambda trainer: (-(trainer.waiting or 0),))
    rows: list[list[Text | str]] = []
    for e in shown:
        waiting = f"<={percent(e.waiting)}" if _is_bound(e) else percent(e.waiting)
        place: list[Text | str] = [e.job or "-", f"{e.rank}/{e.size}", e.host, _state(e)]
        rows.append([*place, str(e.epoch), *_rates(e), waiting])
    columns = [Column("TRAINER", is_elastic=True), Column("RANK"), _HOST, Column("STATE")]
    columns += [Column("EPOCH", "right"), *_RATES, Column("WAITING", "right")]
    parts = [fitted(columns, rows, width), *_left_out(entries, shown)]
    if any(map(_is_bound, shown)):
        parts.append(plain("<= An upper bound: a prefetch may hide part of this wait.", "dim"))
    # A loader that may also load in its own trainer gets a line on how much the service has made.
    checked = [entry for entry in shown if entry.by_service is not None or entry.note]
    for e in checked:
        made = e.elements if e.by_service is None else e.by_service
        name = f"{e.job} of rank {e.rank}" if e.size > 1 else e.job
        parts.append(
            plain(describe_loader(name, e.elements, made, e.waiting_s, e.note), lines=True)
        )
    return parts


def _caches(entries: Sequence[CacheStats], width: int, most: int | None) -> list[RenderableType]:
    shown = _chosen(entries, most, lambda cache: (-cache.size_bytes,))
    rows: list[list[Text | str]]
    rows = [[e.name, str(e.workers), size(e.size_bytes), percent(e.hit_rate)] for e in shown]
    columns = [Column("CACHE", is_elastic=True)]
    columns += [Column(name, "right") for name in ("WORKERS", "SIZE", "HIT RATE")]
    return [fitted(columns, rows, width), *_left_out(entries, shown)]


def _is_bound(trainer: TrainerStats) -> bool:
    """Whether a trainer's share of waiting is only an upper bound, and large enough to show."""
    # Less than 0.005 would be shown as 0%.
    return not trainer.waiting_is_exact and (trainer.waiting or 0) >= 0.005


def _notes(report: Report, most: int, in_full: bool) -> list[Text]:
    """The latest failures, losses, warnings and refusals, `most` of each kind.

    A loss is data that trainers have missed. Unless `in_full`, a failure gets only its first line.
    """
    servers: list[tuple[str, ServerInfo]]
    servers = [(f"Dispatcher {entry.index}", entry) for entry in report.dispatchers]
    servers += [(f"Worker {entry.rank}", entry) for entry in report.workers]
    failures = [
        f"{name} is {entry.state}: {_excerpt(entry.failure, _FAILURE_LINES if in_full else 1)}"
        for name, entry in servers
        if entry.failure and entry.state not in ("up", "leaving", "left")
    ]
    lost = [
        f"{time.strftime('%H:%M:%S', time.localtime(loss.time))} {loss.describe()}"
        for loss in report.losses
    ]
    warnings = [f"Warning: {text}" for text in dict.fromkeys(report.warnings)]
    refused = [f"Refused {report.refused_total:,} connection(s). The service's log says whose."]
    notes = []
    for texts, count, style in [
        (failures, len(failures), "red"),
        (lost, report.losses_total, "red"),
        (warnings, len(warnings), "yellow"),
        (refused if report.refused_total else [], 0, "yellow"),
    ]:
        lines = [plain(text, style, lines=True) for text in texts[-most:]]
        if count > most:
            lines[-1].append(f" ({count - most} more like this; see --json.)", "dim")
        notes += lines
    return notes


def _excerpt(failure: str, most_lines: int) -> str:
    """A failure's text, cut to `most_lines`.

    The first line says what happened, and the last ones, from the server's log, why.
    """
    first, *rest = failure.strip().splitlines() or [""]
    kept = rest[max(0, len(rest) - most_lines + 1) :]
    return "\n".join(line[:300] for line in [first, *kept])


def plain(text: object, style: str = "", *, lines: bool = False) -> Text:
    """Text for rich, without markup, control characters, and whatever else standard output can't
    take.

    With `lines`, line ends are kept.
    """
    shown = "".join(c if c.isprintable() or (lines and c == "\n") else " " for c in str(text))
    encoding = sys.stdout.encoding or "utf-8"
    return Text(shown.encode(encoding, "replace").decode(encoding), style)


def amount(value: float | None) -> str:
    """A number in a few characters, such as 0.12, 12.3 or 30M."""
    if value is None:
        return _UNKNOWN
    # A suffix is used from ten of its units on. The odd limits allow for rounding up.
    for unit, suffix in (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if value >= 9.9995 * unit:
            return f"{value / unit:.0f}{suffix}"
    if value >= 99.95 or not value:
        return f"{value:.0f}"
    return f"{value:.2f}" if value < 1 else f"{value:.1f}"


def percent(share: float | None) -> str:
    return _UNKNOWN if share is None else f"{share:.0%}"


def size(in_bytes: float | None) -> str:
    """A number of bytes in a few characters, such as 512 MB or 1.5 GB."""
    if in_bytes is None:
        return _UNKNOWN
    for unit, suffix in (1e12, "TB"), (1e9, "GB"):
        # The odd limits allow for rounding, so that 999.7 MB is shown as 1.0 GB.
        if in_bytes >= 0.9995 * unit:
            decimals = 1 if in_bytes < 99.95 * unit else 0
            return f"{in_bytes / unit:.{decimals}f} {suffix}"
    return f"{in_bytes / 1e6:.0f} MB"


def shortened(text: str, width: int) -> str:
    """Cut text to `width` cells, from the middle, since names often differ only in a number at
    their end.
    """
    if cell_len(text) <= width:
        return text
    head, tail = text[: (width - 2) // 2], text[len(text) - (width - 1) // 2 :]
    while cell_len(head + tail) > width - 2:  # Some characters take two cells.
        head, tail = (head[:-1], tail) if len(head) >= len(tail) else (head, tail[1:])
    return f"{head}..{tail}"


def _without_domain(names: Sequence[str]) -> Sequence[str]:
    """The host names without their domain, if they all have the same one."""
    endings = {name.partition(".")[2] for name in names if name}
    # An ending with a final digit is part of an IP address.
    is_domain = len(endings) == 1 and not next(iter(endings))[-1:].isdigit()
    return [name.partition(".")[0] for name in names] if is_domain else names


def fitted(
    columns: Sequence[Column], rows: Sequence[Sequence[Text | str]], width: int
) -> RenderableType:
    """A rich table of these rows, made to fit `width` without cutting a number.

    rich alone would shrink every column. So, for as long as the table is too wide, this drops the
    hosts' domain, then the optional columns, and then shortens the widest elastic ones.
    """
    cells = {
        column: [cell if isinstance(cell, Text) else plain(cell) for cell in values]
        for column, values in zip(columns, zip(*rows))
    }
    widths = {c: max(len(c.title), *(cell.cell_len for cell in cells[c])) for c in columns}

    def excess(least_name: int = sys.maxsize) -> int:
        """By how much the table is too wide, if elastic columns are cut to `least_name`."""
        needed = [min(w, least_name) if c.is_elastic else w for c, w in widths.items()]
        return sum(needed) + _GAP * (len(needed) - 1) - width

    if _HOST in columns and excess() > 0:
        names = _without_domain([cell.plain for cell in cells[_HOST]])
        cells[_HOST] = list(map(plain, names))
        widths[_HOST] = max(map(cell_len, [_HOST.title, *names]))
    for column in columns:
        if column.is_optional and excess(_LEAST_NAME) > 0:
            del widths[column]
    elastic = [column for column in widths if column.is_elastic]
    widths.update({column: min(widths[column], width) for column in elastic})
    # Stop when the table fits, or when no elastic column may be shortened any further.
    while excess() > max(0, excess(_LEAST_NAME)):
        widths[max(elastic, key=widths.__getitem__)] -= 1
    for column in elastic:
        cells[column] = [plain(shortened(cell.plain, widths[column])) for cell in cells[column]]
    table = Table(box=None, pad_edge=False, padding=(0, _GAP // 2), header_style="bold")
    for column in widths:
        table.add_column(column.title, justify=column.align, no_wrap=True, overflow="crop")
    for row in zip(*(cells[column] for column in widths)):
        table.add_row(*row)
    return table
