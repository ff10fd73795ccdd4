"""Numbers and names made short enough for a table that fits its terminal."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Sequence

from rich.cells import cell_len
from rich.console import JustifyMethod, RenderableType
from rich.table import Table
from rich.text import Text

_GAP = 2
_LEAST_NAME = 9
_UNKNOWN = "-"


@dataclasses.dataclass(frozen=True)
class Column:
    """A table's column. For lack of room, elastic ones are shortened and optional ones dropped."""

    title: str
    align: JustifyMethod = "left"
    is_elastic: bool = False
    is_optional: bool = False


def plain(text: object, style: str = "", *, lines: bool = False) -> Text:
    """Without markup, control characters, and whatever else standard output can't take."""
    shown = "".join(c if c.isprintable() or (lines and c == "\n") else " " for c in str(text))
    encoding = sys.stdout.encoding or "utf-8"
    return Text(shown.encode(encoding, "replace").decode(encoding), style)


def amount(value: float | None) -> str:
    if value is None:
        return _UNKNOWN
    for unit, suffix in (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if value >= 9.9995 * unit:
            return f"{value / unit:.0f}{suffix}"
    return f"{value:.0f}" if value >= 99.95 or not value else f"{value:.{1 + (value < 1)}f}"


def percent(share: float | None) -> str:
    return _UNKNOWN if share is None else f"{share:.0%}"


def size(in_bytes: float | None) -> str:
    if in_bytes is None:
        return _UNKNOWN
    for unit, suffix in (1e12, "TB"), (1e9, "GB"):
        if in_bytes >= 0.9995 * unit:
            return f"{in_bytes / unit:.{int(in_bytes < 99.95 * unit)}f} {suffix}"
    return f"{in_bytes / 1e6:.0f} MB"


def shortened(text: str, width: int) -> str:
    """Cuts from the middle, since names often differ only in a number at their end."""
    if cell_len(text) <= width:
        return text
    head, tail = text[: (width - 2) // 2], text[len(text) - (width - 1) // 2 :]
    while cell_len(head + tail) > width - 2:  # Some characters take two cells.
        head, tail = (head[:-1], tail) if len(head) >= len(tail) else (head, tail[1:])
    return f"{head}..{tail}"


def _without_domain(names: Sequence[str]) -> Sequence[str]:
    """Drops the endings from a dot on that all names share."""
    endings = {name.partition(".")[2] for name in names if name}
    is_domain = len(endings) == 1 and not next(iter(endings))[-1:].isdigit()
    return [name.partition(".")[0] for name in names] if is_domain else names


def fitted(
    columns: Sequence[Column], rows: Sequence[Sequence[Text | str]], width: int
) -> RenderableType:
    cells = {
        column: [cell if isinstance(cell, Text) else plain(cell) for cell in values]
        for column, values in zip(columns, zip(*rows))
    }
    widths = {c: max(len(c.title), *(cell.cell_len for cell in cells[c])) for c in columns}

    def excess(least_name: int = sys.maxsize) -> int:
        needed = [min(w, least_name) if c.is_elastic else w for c, w in widths.items()]
        return sum(needed) + _GAP * (len(needed) - 1) - width

    for column in columns:
        if column.title == "HOST" and excess() > 0:
            names = _without_domain([cell.plain for cell in cells[column]])
            cells[column] = list(map(plain, names))
            widths[column] = max(map(cell_len, [column.title, *names]))
    for column in columns:
        if column.is_optional and excess(_LEAST_NAME) > 0:
            del widths[column]
    elastic = [column for column in widths if column.is_elastic]
    widths.update({column: min(widths[column], width) for column in elastic})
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
