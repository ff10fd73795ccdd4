"""Outlines installed modules as they are right after their import, in a new process.

That takes as long as the import, so the result is kept in the user's cache folder until one of the
modules' files changes. It holds names and checksums, and no values.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import marshal
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from dsrun.errors import PipelineError
from dsrun.frameworks.python.inheritance import outlines
from dsrun.frameworks.python.inheritance.outlines import Outline, Tier

_MOST_KEPT = 100
_LONGEST_S = 600.0


@functools.lru_cache(maxsize=8)
def survey(modules: tuple[str, ...]) -> dict[str, Outline]:
    """Of these modules, and of all that they import."""
    from dsrun.config.placement import without_launcher_variables

    files = [vars(sys.modules[name]).get("__file__") for name in modules]
    # A survey by other code is not found, so the format needs no version of its own.
    asked = sys.executable, modules, files, _stamps([__file__, outlines.__file__])
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "dsrun")
    path = folder / f"survey-{hashlib.sha256(repr(asked).encode()).hexdigest()[:32]}"
    with contextlib.suppress(OSError, EOFError, ValueError, TypeError):
        stamps, found = marshal.loads(path.read_bytes())
        if stamps == _stamps(stamps):
            return found
    with tempfile.TemporaryFile() as result:
        try:
            subprocess.run(
                [sys.executable, "-m", __name__, str(result.fileno())],
                input=marshal.dumps((list(map(os.fspath, sys.path)), modules)),
                env=without_launcher_variables(os.environ),
                pass_fds=[result.fileno()],
                capture_output=True,
                timeout=_LONGEST_S,
                check=True,
            )
        except (OSError, subprocess.SubprocessError) as error:
            said = (getattr(error, "stderr", b"") or b"").decode(errors="replace").strip()
            raise PipelineError(
                f"Can't tell what the program has changed in {', '.join(modules)}, because a new "
                f"process can't import them: {said[-500:] or error}"
            ) from None
        result.seek(0)
        data = result.read()
    with contextlib.suppress(OSError):
        _keep(path, data)
    return marshal.loads(data)[1]


def _keep(path: Path, data: bytes) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix="survey-", delete=False) as file:
        file.write(data)
    os.replace(file.name, path)
    for old in sorted(path.parent.glob("survey-*"), key=os.path.getmtime)[:-_MOST_KEPT]:
        old.unlink()


def _stamps(paths: Any) -> dict[str, tuple[int, int]]:
    return {path: ((status := os.stat(path)).st_size, status.st_mtime_ns) for path in paths}


def _main() -> None:
    sys.path[:], modules = marshal.load(sys.stdin.buffer)
    for name in modules:
        with contextlib.suppress(Exception):  # It is then left out, as it is in a runner.
            importlib.import_module(name)
    loaded = {
        name: module
        for name, module in sorted(sys.modules.items())
        if issubclass(type(module), type(sys))
        and vars(module).get("__name__") == name
        and outlines.tier_of(name) is not Tier.NONE
    }
    known: dict[int, Any] = {}
    found = {name: outlines.outline(name, known) for name in loaded}
    files = (vars(module).get("__file__") for module in loaded.values())
    stamps = _stamps(path for path in files if isinstance(path, str) and os.path.isfile(path))
    with open(int(sys.argv[1]), "wb") as result:
        marshal.dump((stamps, found), result)
    os._exit(0)  # A package's threads or exit handlers must not hold this up.


if __name__ == "__main__":
    _main()
