"""`dsrun status --watch`: asks for the service's report once a second, and shows each.

It goes on while no service answers, since one may be restarting. A *document* is one update: a
report, or an `Unreachable`. A report's *verdict* is its last line, on whether trainers wait.
"""

from __future__ import annotations

import collections
import itertools
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Union

import click
import msgspec
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.segment import SegmentLines
from rich.text import Text

from dsrun.cli.status import view
from dsrun.cli.status.view import amount, percent, plain
from dsrun.errors import DsrunError
from dsrun.net.messages.status import Report

_EVERY_S = 1.0
_HISTORY = 48  # The number of updates in a sparkline.
_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.:-=+*#"


class Unreachable(msgspec.Struct, kw_only=True):
    """Stands in for the report while no service answers."""

    state: str = "unreachable"
    error: str
    time: float


Document = Union[Report, Unreachable]


def documents(ask: Callable[[], Report]) -> Iterator[Document]:
    """Yield the service's report once a second, or an Unreachable while it does not answer.

    Only a failure of the very first call raises: a wrong path is then likelier than a restart.
    """
    yield ask()
    while True:
        time.sleep(_EVERY_S)
        try:
            document: Document = ask()
        except DsrunError as error:
            document = Unreachable(error=str(error), time=round(time.time(), 3))
        yield document


def as_json(updates: Iterable[Document]) -> None:
    for document in updates:
        click.echo(json.dumps(msgspec.to_builtins(document)))


def as_text(updates: Iterator[Document]) -> None:
    """Redraw the status in place on a terminal. Elsewhere, print each update after the last."""
    console, screen = view.new_console(), Screen()
    first = next(updates)  # So that an error comes before the cursor is hidden.
    updates = itertools.chain([first], updates)
    if console.is_terminal and not console.is_dumb_terminal:
        with Live(console=console, auto_refresh=False, vertical_overflow="crop") as live:
            for document in updates:
                screen.note(document)
                live.update(screen.fitted(console), refresh=True)
    else:
        was_away = False
        for document in updates:
            screen.note(document)
            # An outage is printed once, and not each second.
            if not (was_away and screen.away):
                console.print(
                    plain(_clock(document)), screen.drawn(console, None), Text(), sep="\n"
                )
            was_away = screen.away is not None


class Screen:
    """The latest report, with a history of the rate and of the longest wait."""

    def __init__(self) -> None:
        self.away: Unreachable | None = None  # The first failure since the last answer.
        self._last: Report
        self._rates: collections.deque[float | None] = collections.deque(maxlen=_HISTORY)
        self._waits: collections.deque[float | None] = collections.deque(maxlen=_HISTORY)

    def note(self, document: Document) -> None:
        """Take in an update. The history gets a gap if no trainer is known to be reading."""
        if isinstance(document, Unreachable):
            self.away = self.away or document
        else:
            self.away, self._last = None, document
        trainers = document.trainers if isinstance(document, Report) else []
        reading = [trainer for trainer in trainers if trainer.state == "reading"]
        self._rates.append(view.total(trainer.elements_per_s for trainer in reading))
        self._waits.append(max((trainer.waiting or 0 for trainer in reading), default=None))

    def drawn(self, console: Console, most_rows: int | None) -> RenderableType:
        """The report and its history, or a notice that the service is away."""
        bars = _ASCII_BARS if console.options.ascii_only else _BARS
        # The label and the figure before each sparkline take 20 columns.
        count = max(1, console.width - 20)
        rates, waits = list(self._rates)[-count:], list(self._waits)[-count:]
        top = max(filter(None, rates), default=1.0)
        history = [
            plain(f"elements/s {amount(rates[-1]):>6}  {_sparkline(rates, top, bars)}"),
            plain(f"waiting    {percent(waits[-1]):>6}  {_sparkline(waits, 1.0, bars)}"),
        ]
        if self.away:
            said = f"No service has answered since {_clock(self.away)}. Still trying; Ctrl-C ends."
            return Group(*history, Text(), plain(said, "bold red"), plain(self.away.error))
        return view.render(self._last, console.width, most_rows, history)

    def fitted(self, console: Console) -> RenderableType:
        """What `drawn` gives, with as many rows in each table as leave the verdict visible."""
        rows = console.height
        while True:
            drawn = self.drawn(console, rows)
            lines = console.render_lines(drawn, pad=False)
            excess = len(lines) - console.height + 1
            if excess <= 0 or self.away:
                return drawn
            # The tables can shrink no further. So drop the blank lines, and cut what is above the
            # verdict.
            if rows == 1:
                verdict = console.render_lines(view.verdict_line(self._last), pad=False)
                above = [line for line in lines[: -len(verdict)] if any(s.text for s in line)]
                room = max(0, console.height - 1 - len(verdict))
                return SegmentLines([*above[:room], *verdict], new_lines=True)
            # One row less saves up to three lines: one each for dispatchers, workers and trainers.
            rows = max(1, rows - max(1, excess // 3))


def _sparkline(values: Sequence[float | None], top: float, bars: str) -> str:
    """One of the `bars` for each value, the tallest for `top`, and a space for None."""
    return "".join(" " if v is None else bars[round(v / top * (len(bars) - 1))] for v in values)


def _clock(document: Document) -> str:
    return time.strftime("%H:%M:%S", time.localtime(document.time))
