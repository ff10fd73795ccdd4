"""Shows the ranks' output line by line with their rank, and keeps it in files on request.

A *rank* is one of the job's numbered processes, and a *stream* is "stdout" or "stderr". The ranks
of a service log in JSON, one *record* on each line, so that the launcher can choose which records
to show and in what format.
"""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dsrun import logs
from dsrun.errors import ConfigError
from dsrun.launch.spec import LaunchSpec

Record = dict[str, Any]

_DESCRIPTORS = {"stdout": 1, "stderr": 2}
# A rank that never ends a line must not fill the launcher's memory.
_MAX_LINE_BYTES = 1 << 20
# A lone \r ends a line too, or a progress bar would show nothing until it is done.
_LINE_END = re.compile(rb"\r*\n|\r+(?=[^\r\n])")


class Output:
    """Splits what the ranks print into lines, and shows and saves them.

    With `should_show`, the JSON log records on their standard error are shown in the user's log
    format, if it returns true for the rank and the record.
    """

    def __init__(
        self, spec: LaunchSpec, should_show: Callable[[int, Record], bool] | None = None
    ) -> None:
        self._closed: set[str] = set()  # The launcher's own streams that nobody reads any more.
        self._spec = spec
        self._should_show = should_show
        # Both are by rank and stream: the line that has not ended yet, and the file to append to.
        self._partial: dict[tuple[int, str], bytes] = defaultdict(bytes)
        self._files: dict[tuple[int, str], Path] = {}
        for rank in range(spec.num_proc):
            self.add_rank(rank)

    def add_rank(self, rank: int) -> None:
        """Create a rank's output files, unless an earlier rank with that number has had them."""
        if (folder := self._spec.output_folder) and (rank, "stdout") not in self._files:
            self._files |= _create_files(folder, rank, self._spec.num_proc)

    @property
    def reader_left(self) -> bool:
        """Whether the launcher's own output has been closed, as by `| head`."""
        return bool(self._closed)

    def feed(self, rank: int, stream: str, data: bytes) -> None:
        """Take in a piece of what a rank has written to "stdout" or "stderr"."""
        if not self._has_records(stream):
            # A stream with records is saved later, line by line, once those have been formatted.
            self._save(rank, stream, data)
        *lines, rest = _LINE_END.split(self._partial[rank, stream] + data)
        if len(rest) > _MAX_LINE_BYTES:
            lines, rest = [*lines, rest], b""
        self._partial[rank, stream] = rest
        self._show(rank, stream, lines)

    def flush(self, rank: int) -> None:
        """Show a last line that has no line end."""
        for stream in _DESCRIPTORS:
            if rest := self._partial.pop((rank, stream), b"").rstrip(b"\r"):
                self._show(rank, stream, [rest])

    def _has_records(self, stream: str) -> bool:
        return self._should_show is not None and stream == "stderr"

    def _show(self, rank: int, stream: str, lines: list[bytes]) -> None:
        # Records are processed even if nobody reads them, to be saved and seen by `should_show`.
        if stream not in self._closed or self._has_records(stream):
            self._write(stream, b"".join(self._take_line(rank, stream, line) for line in lines))

    def _take_line(self, rank: int, stream: str, line: bytes) -> bytes:
        """Return what to show for a line, if anything, and save it if its stream has records."""
        # Bytes that are not UTF-8 pass through as they are, except into JSON, which can't hold
        # them.
        errors = "replace" if self._spec.log_format == "json" else "surrogateescape"
        text = line.decode(errors=errors)
        record = logs.parse(text) if self._has_records(stream) else None
        if record is None or self._should_show is None:
            if self._has_records(stream):
                self._save(rank, stream, line + b"\n")
            return self._render(logs.make_record(text, rank=rank, stream=stream))
        rendered = self._render({**record, "rank": rank})
        self._save(rank, stream, rendered)
        is_enabled = logs.LOGGER.isEnabledFor(getattr(logging, record["level"]))
        # `should_show` is asked first, since it takes note of records at every level.
        return rendered if self._should_show(rank, record) and is_enabled else b""

    def _render(self, record: Record) -> bytes:
        text = logs.render(record, self._spec.log_format, timestamps=self._spec.timestamps)
        return text.encode(errors="surrogateescape") + b"\n"

    def _write(self, stream: str, data: bytes) -> None:
        try:
            logs.write(_DESCRIPTORS[stream], data)
        except OSError:
            self._closed.add(stream)

    def _save(self, rank: int, stream: str, data: bytes) -> None:
        """Append to a rank's file, if it has one. After an error, that file is given up."""
        if path := self._files.get((rank, stream)):
            try:
                # Opened for each write, as a thousand ranks would exceed the open-file limit.
                with path.open("ab") as file:
                    file.write(data)
            except OSError as error:
                del self._files[rank, stream]
                logs.LOGGER.warning("%s is incomplete from here on: %s", path, error.strerror)


def _create_files(folder: Path, rank: int, size: int) -> dict[tuple[int, str], Path]:
    """Create a rank's empty output files in horovodrun's layout, with ranks padded so that they
    sort.
    """
    width = len(str(size - 1))
    files = {(rank, stream): folder / f"rank.{rank:0{width}}" / stream for stream in _DESCRIPTORS}
    try:
        for path in files.values():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"")
    except OSError as error:
        raise ConfigError(
            f"Can't write {error.filename}: {error.strerror}. "
            "Give --output-filename a folder that you can write to."
        ) from None
    return files
