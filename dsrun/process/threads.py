"""Starts background threads whose failure is not lost."""

from __future__ import annotations

import contextlib
import errno
import os
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

CLOSING = "dsrun-close"  # The name of the threads that a runner waits for at its end.


def end_process(error: BaseException) -> NoReturn:
    """Prints the error and exits at once.

    A supervised process must not look alive with a part of it dead.
    """
    try:
        traceback.print_exception(type(error), error, error.__traceback__)
    finally:
        os._exit(1)


def start(
    name: str, target: Callable[[], object], on_error: Callable[[Exception], object] = end_process
) -> threading.Thread:
    """Runs `target` in a daemon thread. Its exception goes to `on_error`, or else ends the process.

    Raises OSError where the host allows no more threads.
    """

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
    """Handles one request in a new thread, whose failure is only printed.

    Returns False if no thread can be started.
    """
    with contextlib.suppress(OSError):
        return bool(start(name, target, lambda error: traceback.print_exc()))
    return False
