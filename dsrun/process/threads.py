"""Background threads whose failure is not lost."""

from __future__ import annotations

import contextlib
import errno
import os
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

CLOSING = "dsrun-close"  # The name of those that a runner awaits at its end.


def end_process(error: BaseException) -> NoReturn:
    """For a supervised process, which must not look alive with a part of it dead."""
    try:
        traceback.print_exception(type(error), error, error.__traceback__)
    finally:
        os._exit(1)


def start(
    name: str, target: Callable[[], object], on_error: Callable[[Exception], object] = end_process
) -> threading.Thread:
    """Run `target` in a daemon thread. Raises OSError where the host allows no more."""

    def run() -> None:
        try:
            target()
        except Exception as error:
            on_error(error)

    thread = threading.Thread(target=run, name=f"dsrun-{name}", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise OSError(errno.EAGAIN, str(error)) from None
    return thread


def serve(name: str, target: Callable[[], object]) -> bool:
    """For one request, whose failure must not end the process. Returns whether it has a thread."""
    with contextlib.suppress(OSError):
        return bool(start(name, target, lambda error: traceback.print_exc()))
    return False
