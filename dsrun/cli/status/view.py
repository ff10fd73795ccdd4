"""Draws the status document. All text goes through `plain`, so none of it is read as markup."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.text import Text

from dsrun.cli.status.cells import Column, amount, fitted, percent, plain, size
from dsrun.net import losses

Entry = Mapping[str, Any]

_NOTES_SHOWN = 3  # Of each kind.
_FAILURE_LINES = 4
_VERDICT_STYLES = {"fed": "green", "workers": "yellow", "network": "yellow", "trainer": "yellow"}
_STATE_STYLES = {"up": "green", "reading": "green", "failed": "red", "lost": "red", "left": "dim"}

_PLACE = [Column("HOST", is_elastic=True), Column("ADDRESS", is_optional=True), Column("STATE")]
_USE = [Column("CPU", "right"), Column("MEMORY", "right")]
_RATES = [Column("ELEM/S", "right"), Column("MB/S", "right")]
_RESTARTS = Column("RESTARTS", "right")


def new_console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


def render(
    document: Entry, width: int, most_rows: int | None = None, history: Sequence[Text] = ()
) -> RenderableType:
    """With `most_rows`, a table shows only that many: those that most need a look."""
    workers, trainers = document["workers"], document["trainers"]
    up = sum(worker["state"] == "up" for worker in workers)
    title = f"Service {document['service_id']} is {document['state']}: {up} of {len(workers)} "
    parts: list[RenderableType] = [plain(f"{title}workers up, {len(trainers)} trainer(s)", "bold")]
    for entries, table in [
        (document["dispatchers"], _dispatchers),
        (workers, _workers),
        (trainers, _trainers),
    ]:
        if entries:
            parts += [Text(), *table(entries, width, most_rows)]
    if notes := _notes(document, _NOTES_SHOWN if most_rows is None else 1, most_rows is None):
        parts += [Text(), *notes]
    if history:
        parts += [Text(), *history]
    return Group(*parts, Text(), verdict_line(document))


def verdict_line(document: Entry) -> Text:
    verdict = document["verdict"]
    return plain(verdict["text"], f"bold {_VERDICT_STYLES.get(verdict['kind'], '')}")


def total(entries: Sequence[Entry], field: str) -> float | None:
    known = [entry[field] for entry in entries if entry[field] is not None]
    return sum(known) if known else None


def _chosen(entries: Sequence[Entry], most: int | None, urgency: Any) -> list[Entry]:
    picked = sorted(range(len(entries)), key=lambda index: urgency(entries[index]))[:most]
    return [entries[index] for index in sorted(picked)]


def _server_urgency(server: Entry) -> tuple[bool, bool, int]:
    return server["state"] == "left", server["state"] == "up", -server.get("restarts", 0)


def _left_out(entries: Sequence[Entry], shown: Sequence[Entry]) -> list[Text]:
    more = len(entries) - len(shown)
    return [plain(f"and {more} more", "dim")] if more else []


def _state(entry: Entry) -> Text:
    return plain(entry["state"], _STATE_STYLES.get(entry["state"], "yellow"))


def _server(entry: Entry) -> list[Text | str]:
    return [entry["host"], entry["address"], _state(entry), *_use(entry)]


def _use(entry: Entry) -> list[str]:
    return [percent(entry["cpu_cores"]), size(entry["memory_bytes"])]


def _rates(entry: Entry) -> list[str]:
    in_bytes = entry["bytes_per_s"]
    return [amount(entry["elements_per_s"]), amount(in_bytes and in_bytes / 1e6)]


def _dispatchers(entries: Sequence[Entry], width: int, most: int | None) -> list[RenderableType]:
    shown = _chosen(entries, most, _server_urgency)
    rows = [[str(e["index"]), *_server(e), str(e.get("restarts", 0))] for e in shown]
    columns = [Column("DISP"), *_PLACE, *_USE, _RESTARTS]
    return [fitted(columns, rows, width), *_left_out(entries, shown)]


def _workers(entries: Sequence[Entry], width: int, most: int | None) -> list[RenderableType]:
    shown = _chosen(entries, most, _server_urgency)
    rows = [[str(e["rank"]), *_server(e), *_rates(e), str(e.get("restarts", 0))] for e in shown]
    if len(entries) > 1:
        fields = "cpu_cores", "memory_bytes", "elements_per_s", "bytes_per_s"
        sums = {field: total(entries, field) for field in fields}
        restarts = sum(entry.get("restarts", 0) for entry in entries)
        rows.append(["all", "", "", "", *_use(sums), *_rates(sums), str(restarts)])
    columns = [Column("WORKER"), *_PLACE, *_USE, *_RATES, _RESTARTS]
    parts = [fitted(columns, rows, width), *_left_out(entries, shown)]
    if not all(entry["counted"] for entry in entries):
        parts.append(plain("- TensorFlow's own server sends this data, and counts nothing.", "dim"))
    return parts


def _trainers(entries: Sequence[Entry], width: int, most: int | None) -> list[RenderableType]:
    shown = _chosen(entries, most, lambda trainer: -(trainer["waiting"] or 0))
    rows: list[list[Text | str]] = []
    for e in shown:
        waiting = "<=" * _is_bound(e) + percent(e["waiting"])
        place = [e["job"] or "-", f"{e['rank']}/{e['size']}", e["host"], _state(e)]
        rows.append([*place, str(e["epoch"]), *_rates(e), waiting])
    columns = [Column("TRAINER", is_elastic=True), Column("RANK"), _PLACE[0], Column("STATE")]
    columns += [Column("EPOCH", "right"), *_RATES, Column("WAITING", "right")]
    parts = [fitted(columns, rows, width), *_left_out(entries, shown)]
    if any(map(_is_bound, shown)):
        parts.append(plain("<= An upper bound: a prefetch may hide part of this wait.", "dim"))
    return parts


def _is_bound(trainer: Entry) -> bool:
    return not trainer["waiting_is_exact"] and (trainer["waiting"] or 0) >= 0.005


def _notes(document: Entry, most: int, in_full: bool) -> list[Text]:
    servers = [(f"Dispatcher {entry['index']}", entry) for entry in document["dispatchers"]]
    servers += [(f"Worker {entry['rank']}", entry) for entry in document["workers"]]
    failures = [
        f"{name} is {entry['state']}: {_ends(entry['failure'], _FAILURE_LINES if in_full else 1)}"
        for name, entry in servers
        if entry["failure"] and entry["state"] not in ("up", "leaving", "left")
    ]
    lost = [
        f"{time.strftime('%H:%M:%S', time.localtime(loss['time']))} {losses.describe(loss)}"
        for loss in document["losses"]
    ]
    warnings = [f"Warning: {text}" for text in dict.fromkeys(document["warnings"])]
    notes = []
    for texts, count, style in [
        (failures, len(failures), "red"),
        (lost, document["losses_total"], "red"),
        (warnings, len(warnings), "yellow"),
    ]:
        lines = [plain(text, style, lines=True) for text in texts[-most:]]
        if count > most:
            lines[-1].append(f" ({count - most} more like this; see --json.)", "dim")
        notes += lines
    return notes


def _ends(failure: str, most_lines: int) -> str:
    """The first line says what happened, and the last ones, from the server's log, why."""
    first, *rest = failure.strip().splitlines() or [""]
    kept = rest[max(0, len(rest) - most_lines + 1) :]
    return "\n".join(line[:300] for line in [first, *kept])
