"""The logs of the processes that tests start. A test that fails keeps all that it has met."""

import contextlib
import itertools
import re
import shutil
import tempfile
from pathlib import Path

KEPT = Path(__file__).parents[2] / "build" / "logs"
_SHOWN_LINES = 40

_folder = tempfile.TemporaryDirectory(prefix="dsrun-test-logs-")
_numbers = itertools.count()
_commands = {}  # By their logs' paths.
_closed = []  # The paths of those that have ended during this test.


@contextlib.contextmanager
def log_of(argv):
    """An open file for a command's output. It can be read by its `name`."""
    path = Path(_folder.name, f"{next(_numbers)}.log")
    _commands[path] = " ".join(map(str, argv))
    try:
        with path.open("wb") as file:
            yield file
    finally:
        _closed.append(path)


def keep(test):
    """Copy the logs, shared services' too. Returns a title and the last lines of each."""
    folder = KEPT / re.sub(r"[^\w.]+", "-", test)[-200:]
    shutil.rmtree(folder, ignore_errors=True)
    sections = []
    for path, command in _commands.copy().items():
        folder.mkdir(parents=True, exist_ok=True)
        copy, text = folder / path.name, path.read_text(errors="replace")
        copy.write_text(f"$ {command}\n{text}")
        lines = [line[:500] for line in [f"$ {command}", *text.splitlines()[-_SHOWN_LINES:]]]
        sections.append((str(copy), "\n".join(lines)))
    return sections


def drop_closed():
    for path in _closed:
        del _commands[path]
        path.unlink()
    _closed.clear()
