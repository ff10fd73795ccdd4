"""Lets Ctrl-C reach a main thread that waits inside TensorFlow, where Python can't raise it.

The signal's wake-up byte tells a thread of ours. If the main thread then stays where it is, the
readers fail, TensorFlow returns, and Python raises KeyboardInterrupt.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from types import FrameType

from dsrun.frameworks.tensorflow.private import errors_without_python

_STUCK_S = 0.25
_LOOK_S = 0.01

_pipe: tuple[int, int] | None = None
_stuck_at: tuple[FrameType, int] | None = None


def watch() -> None:
    """Does nothing outside the main thread, or where an event loop has the wake-up descriptor."""
    global _pipe
    if threading.current_thread() is not threading.main_thread():
        return
    if _pipe is None:
        _pipe = os.pipe()
        os.set_blocking(_pipe[1], False)
        threading.Thread(target=_listen, args=_pipe[:1], name="dsrun-ctrl-c", daemon=True).start()
    other = signal.set_wakeup_fd(_pipe[1], warn_on_full_buffer=False)
    if other not in (-1, _pipe[1]):
        signal.set_wakeup_fd(other)


def is_waiting() -> bool:
    """Whether a Ctrl-C has come that the main thread can't attend to."""
    return _stuck_at is not None and _place() == _stuck_at


def _place() -> tuple[FrameType, int]:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return frame, frame.f_lasti


def _listen(pipe: int) -> None:
    global _stuck_at
    while numbers := os.read(pipe, 64):
        # A program with a handler of its own may want to finish its step.
        if (
            signal.SIGINT in numbers
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        ):
            place, since = _place(), time.monotonic()
            while _place() == place and time.monotonic() - since < _STUCK_S:
                time.sleep(_LOOK_S)
            if _place() == place:
                with errors_without_python():
                    _stuck_at = place
                    while _place() == place:
                        time.sleep(_LOOK_S)
            del place
            _stuck_at = None


def _forget() -> None:
    """A forked child's signals are not this process's."""
    global _pipe, _stuck_at
    if _pipe and (other := signal.set_wakeup_fd(-1)) != _pipe[1]:
        signal.set_wakeup_fd(other)
    _pipe = _stuck_at = None


os.register_at_fork(after_in_child=_forget)
