"""The folder in which TensorFlow's dispatcher keeps its journal, and what can go wrong with it.

The *journal* is the dispatcher's log of its own state. A dispatcher that is started again replays
it, and so knows its datasets and jobs. Its files are series of TFRecords.
"""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import shutil
import struct
import tempfile
from pathlib import Path

_log = logging.getLogger(__name__)

_LENGTH = struct.Struct("<Q")
_FRAMING_BYTES = 16  # A record's length, and two checksums.
_RECORDS = "tf_data_dispatcher_journal"  # TensorFlow's name for the folder.
_FULL_BYTES = 64 * 1024  # A disk with less free space than this counts as full.


class Journal:
    """Prepares the folder for each start of one dispatcher, and watches its disk."""

    def __init__(self, work_dir: str | None, group: int) -> None:
        """`group` is the dispatcher's index in the service.

        Without a `work_dir`, the journal is temporary, and `close` removes it.
        """
        own = f"dsrun-journal-{secrets.token_hex(12)}"
        self._is_temporary = not work_dir
        self._folder = f"{work_dir.rstrip('/')}/dispatcher-{group}" if work_dir else _temporary(own)
        # A URL such as gs://... can be opened only by TensorFlow, and so is never checked here.
        self._is_local = "://" not in self._folder
        self._in_use = False  # Whether the latest dispatcher was given the folder.
        # This id changes when a dispatcher starts that knows nothing of the one before.
        self.generation = secrets.token_hex(4)
        # What is wrong with the journal's disk at present, for the service's status.
        self.trouble: str | None = None

    def prepare(self, *, suspect: bool = False) -> str:
        """Return the folder for a dispatcher that is about to start, or "" if it must do without.

        `suspect` says that the last dispatcher failed to start. An existing journal is then moved
        aside, as a damaged one is.
        """
        self._in_use = True
        if not self._is_local:
            return self._folder
        try:
            if not os.path.isdir(Path(self._folder, _RECORDS)):
                self.generation = secrets.token_hex(4)
            elif damage := self._damage() or (suspect and "can't be replayed"):
                self._set_aside(damage)
            os.makedirs(self._folder, mode=0o700, exist_ok=True)
            self._in_use = not self.check()
        except OSError as error:
            self._in_use = False
            self._complain(
                f"Can't write the dispatcher's journal in {self._folder}: {error.strerror}."
            )
        if not self._in_use:
            self.generation = secrets.token_hex(4)
            # The old journal will miss what this dispatcher does, so no later one may replay it.
            with contextlib.suppress(OSError):
                os.rename(self._folder, f"{self._folder}.stale-{self.generation}")
            _log.warning("The dispatcher starts without a journal.")
        return self._folder if self._in_use else ""

    def check(self) -> str | None:
        """Say what is wrong with the journal's disk, if anything. Each new trouble is logged
        once.
        """
        if self._is_local and self._in_use:
            try:
                usage = shutil.disk_usage(self._folder)
            except OSError as error:
                self._complain(
                    f"The dispatcher's journal {self._folder} is gone: {error.strerror}."
                )
            else:
                if usage.total and usage.free < _FULL_BYTES:  # Some file systems give no sizes.
                    self._complain(f"The disk of the dispatcher's journal {self._folder} is full.")
                else:
                    self.trouble = None
        return self.trouble

    def _complain(self, trouble: str) -> None:
        if trouble != self.trouble:
            _log.warning(
                "%s Readers that use TensorFlow's dispatcher (dsrun.dds, parameter servers) may "
                "fail. Free some space, or choose another --work-dir.",
                trouble,
            )
        self.trouble = trouble

    def _damage(self) -> str | None:
        """Describe a journal file that ends within a record, or return None if all are whole."""
        for path in Path(self._folder, _RECORDS).glob("journal_*"):
            with path.open("rb") as file:
                size, position = os.fstat(file.fileno()).st_size, 0
                while position + _FRAMING_BYTES <= size:
                    file.seek(position)
                    position += _FRAMING_BYTES + _LENGTH.unpack(file.read(_LENGTH.size))[0]
            if position != size:
                return f"is cut short ({path.name} ends within a record)"
        return None

    def _set_aside(self, damage: str) -> None:
        """Move a damaged journal away: replaying a part of it could repeat elements."""
        self.generation = secrets.token_hex(4)
        aside = f"{self._folder}.damaged-{self.generation}"
        os.rename(self._folder, aside)
        _log.warning(
            "The dispatcher's journal %s. It was moved to %s, and the dispatcher starts afresh. "
            "Readers that use it (dsrun.dds, parameter servers) must be started again.",
            damage,
            aside,
        )

    def close(self) -> None:
        """Remove a temporary journal, and the folders to which earlier ones were moved aside."""
        if self._is_temporary:
            for folder in Path(self._folder).parent.glob(f"{Path(self._folder).name}*"):
                shutil.rmtree(folder, ignore_errors=True)


def _temporary(name: str) -> str:
    try:
        return os.path.join(tempfile.gettempdir(), name)
    except FileNotFoundError:  # None can be written to, which `prepare` reports.
        return os.path.join("/tmp", name)
