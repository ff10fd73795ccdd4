"""The callbacks through which a trainer's iterators take elements from Python readers.

A *feed* is the Python object behind a dataset, and a *pass* is one iterator's reading of it. The
dataset's graph (`arrivals` in graph.stages) calls OPEN to have the feed open a `Reader`, and then
NEXT again and again to poll that reader.

This module also makes Ctrl-C reach a main thread that waits inside TensorFlow, where Python can't
raise KeyboardInterrupt. A thread of ours learns of the signal through `signal.set_wakeup_fd`. If
the main thread then stays at the same instruction, the readers are made to fail. TensorFlow
returns, and Python raises KeyboardInterrupt.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import logging
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from dsrun.errors import DsrunError
from dsrun.frameworks.tensorflow.graph import tensors
from dsrun.frameworks.tensorflow.graph.stages import NEXT, OPEN, Decoding
from dsrun.frameworks.tensorflow.private import (
    TensorProto,
    errors_without_python,
    register_callback,
    register_raw_callback,
)
from dsrun.net.arrays import aligned_copy

log = logging.getLogger("dsrun")

_NOTHING = "dsrun_nothing"  # A callback that does nothing. See _Passes._sweep.
# TensorFlow can cancel an iterator only between two calls, so no call waits longer than this.
_TICK_S = 0.1
_SWEEP_INTERVAL_S = 0.25  # Between two searches for dropped iterators.
_YES, _NO = np.array(True), np.array(False)

_STUCK_S = 0.25  # A main thread that has not moved for so long after Ctrl-C counts as stuck.
_LOOK_S = 0.01  # Between two checks of where the main thread is.

_signal_pipe: tuple[int, int] | None = None
_stuck_at: tuple[FrameType, int] | None = None  # Where the main thread is, while it is stuck.


class Feed(Protocol):
    """The Python object that a dataset's elements come from. It opens a Reader for each pass."""

    @property
    def transfer(self) -> Decoding:
        """How the graph turns a reader's arrays into elements."""

    def open(self) -> Reader: ...


class Reader(Protocol):
    """One pass over a feed."""

    def poll(self, timeout_s: float) -> Sequence[np.ndarray] | None:
        """The next arrays, or None if they are not there yet. Raises StopIteration at the end."""

    def close(self) -> None: ...


class ElementError(Exception):
    """A reader's error that stands in the place of one element, so the pass can go on.

    Its only argument is the original exception.
    """


class _Passes:
    """The feeds and open readers of this process, which graphs refer to by number.

    A pass's number is a NumPy scalar that its iterator holds. TensorFlow keeps that very array and
    no copy, so when the array is freed, the iterator has been dropped and its reader can be closed.
    TensorFlow's own way to report that, a generator dataset, changes the malloc settings of the
    whole process for the worse.
    """

    def __init__(self) -> None:
        self.feeds: weakref.WeakValueDictionary[int, Feed] = weakref.WeakValueDictionary()
        self.errors: dict[int, BaseException] = {}  # The last of each feed, as it was raised.
        self._numbers = itertools.count()
        self._feed_numbers: weakref.WeakKeyDictionary[Feed, int] = weakref.WeakKeyDictionary()
        self._owners: weakref.WeakKeyDictionary[Feed, int] = weakref.WeakKeyDictionary()
        self._open: dict[int, Reader] = {}
        self._dropped: list[int] = []
        self._running: set[int] = set()  # The threads that are polling a reader.
        self._exiting = threading.Event()
        self._sweeper: threading.Thread | None = None

    def number_of(self, feed: Feed) -> int:
        """The number by which a graph can open the feed, for as long as the feed lives."""
        number = self._feed_numbers.setdefault(feed, next(self._numbers))
        self.feeds[number] = feed
        return number

    def adopt(self, inner: Feed, owner: Feed) -> None:
        """Have `note_error` keep the errors of the feed `inner` under the number of `owner`.

        This is for a feed that the user's dataset reads only through another one, its owner.
        """
        self._owners[inner] = self.number_of(owner)

    def note_error(self, inner: Feed, error: BaseException) -> None:
        """Keep an error of an adopted feed, for the iterator of its owner's dataset to raise."""
        self.errors[self._owners[inner]] = error

    def open(self, feed_id: np.ndarray) -> np.ndarray:
        """Open a pass over a feed, and return the pass's number as an array.

        The pass is closed once that array has been freed. If the feed is gone, or Python is
        exiting, the pass is empty.
        """
        self._close_dropped()
        feed, number = self.feeds.get(int(feed_id)), next(self._numbers)
        if feed and not self._exiting.is_set():
            with self._noting_errors(feed_id):
                self._open[number] = feed.open()
        if self._sweeper is None:
            self._sweeper = threading.Thread(target=self._sweep, name="dsrun-sweep", daemon=True)
            self._sweeper.start()
        held = aligned_copy(np.array(number, np.int64))
        weakref.finalize(held, self._dropped.append, number)
        return held

    def next(self, number: np.ndarray, feed_id: np.ndarray, types: np.ndarray) -> list[Any]:
        """Poll a pass. Returns whether it goes on, whether an element follows, and that element.

        `types` are the element's dtypes. The graph always expects arrays of those, so an answer
        without an element has dummies.
        """
        reader = self._open.get(int(number))
        if reader is None:  # It has failed, its epoch is over, or Python is exiting.
            return [_NO, _NO, *_filler(types)]
        self._running.add(threading.get_ident())
        try:
            arrays = reader.poll(_TICK_S)
            if _is_interrupt_pending():
                raise InterruptedError("This epoch was ended by Ctrl-C.")
        except StopIteration:
            return [_NO, _NO, *_filler(types)]
        except ElementError as error:
            # TensorFlow turns a ValueError into an InvalidArgumentError, and the other into an
            # UnknownError.
            is_invalid = isinstance(error.args[0], tf.errors.InvalidArgumentError)
            raise (ValueError if is_invalid else RuntimeError)(str(error)) from None
        except BaseException:
            # The pass ends here, since an error on every further call would make ignore_errors()
            # spin.
            self._close(int(number))
            with self._noting_errors(feed_id):
                raise
        finally:
            self._running.discard(threading.get_ident())
        return [_YES, _NO, *_filler(types)] if arrays is None else [_YES, _YES, *arrays]

    @contextlib.contextmanager
    def _noting_errors(self, feed_id: np.ndarray) -> Iterator[None]:
        """Keep an error that ends a pass, since TensorFlow passes on only its text."""
        try:
            yield
        except KeyboardInterrupt as error:
            self.errors[int(feed_id)] = error
            raise
        except (DsrunError, tf.errors.OpError) as error:
            self.errors[int(feed_id)] = error
            # An ignore_errors() in the trainer would otherwise cut the epoch short in silence.
            log.error("This epoch ends early: %s", error)
            if isinstance(error, tf.errors.InvalidArgumentError):
                raise ValueError(error.message) from None  # Which TensorFlow turns back into it.
            raise

    def _close(self, number: int) -> None:
        if reader := self._open.pop(number, None):
            reader.close()

    def _close_dropped(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._close(self._dropped.pop())

    def _sweep(self) -> None:
        """Keep closing the readers whose iterators have been dropped."""
        while not self._exiting.wait(_SWEEP_INTERVAL_S):
            if self._open:
                # TensorFlow lets go of adopted arrays only when it next calls into Python.
                with tf.device("CPU"):
                    tf.raw_ops.PyFunc(input=[], token=_NOTHING, Tout=[])
                self._close_dropped()

    def exit(self) -> None:
        """Close all readers at Python's exit, and wait briefly until no thread polls one.

        A prefetch thread of TensorFlow's that calls Python during its shutdown aborts the process.
        """
        self._exiting.set()
        if self._sweeper:
            self._sweeper.join(2.0)
        numbers = list(self._open.copy())
        for number in numbers:
            self._close(number)
        deadline = time.monotonic() + 2.0
        while numbers and time.monotonic() < deadline:
            time.sleep(_TICK_S / 4)
            if not self._running:
                break


def _filler(types: np.ndarray) -> list[np.ndarray]:
    """Stands in for an element in an answer that has none."""
    # The graph parses each string as a serialized tensor.
    empty = tensors.boxed(TensorProto().SerializeToString())
    dtypes = map(tf.as_dtype, types.tolist())
    return [empty if dtype == tf.string else np.zeros(0, dtype.as_numpy_dtype) for dtype in dtypes]


PASSES = _Passes()
register_callback(OPEN, PASSES.open)
register_raw_callback(NEXT, PASSES.next)
register_callback(_NOTHING, lambda: None)
atexit.register(PASSES.exit)


def watch_for_interrupts() -> None:
    """Have Ctrl-C end the passes that the main thread is waiting for.

    Does nothing outside the main thread, or where an event loop has the wake-up descriptor.
    """
    global _signal_pipe
    if threading.current_thread() is not threading.main_thread():
        return
    if _signal_pipe is None:
        _signal_pipe = os.pipe()
        os.set_blocking(_signal_pipe[1], False)
        threading.Thread(
            target=_listen_for_interrupts, args=_signal_pipe[:1], name="dsrun-ctrl-c", daemon=True
        ).start()
    other = signal.set_wakeup_fd(_signal_pipe[1], warn_on_full_buffer=False)
    if other not in (-1, _signal_pipe[1]):
        signal.set_wakeup_fd(other)


def _is_interrupt_pending() -> bool:
    """Whether a Ctrl-C has come that the main thread can't attend to."""
    return _stuck_at is not None and _main_thread_position() == _stuck_at


def _main_thread_position() -> tuple[FrameType, int]:
    """The main thread's frame and instruction, which stay the same while it is in TensorFlow."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return frame, frame.f_lasti


def _listen_for_interrupts(pipe: int) -> None:
    """After each Ctrl-C, set `_stuck_at` for as long as the main thread does not move."""
    global _stuck_at
    while numbers := os.read(pipe, 64):
        # A program with a handler of its own may want to finish its step.
        if (
            signal.SIGINT in numbers
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        ):
            place, since = _main_thread_position(), time.monotonic()
            while _main_thread_position() == place and time.monotonic() - since < _STUCK_S:
                time.sleep(_LOOK_S)
            if _main_thread_position() == place:
                with errors_without_python():
                    _stuck_at = place
                    while _main_thread_position() == place:
                        time.sleep(_LOOK_S)
            del place
            _stuck_at = None


def _stop_watching_in_child() -> None:
    """Give up the wake-up descriptor in a forked child, whose signals are not its parent's."""
    global _signal_pipe, _stuck_at
    if _signal_pipe and (other := signal.set_wakeup_fd(-1)) != _signal_pipe[1]:
        signal.set_wakeup_fd(other)
    _signal_pipe = _stuck_at = None


os.register_at_fork(after_in_child=_stop_watching_in_child)
