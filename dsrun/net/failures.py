"""Carries an exception of the user's code from a runner to the trainer, and raises it there.

A *runner* is the process in which one of the service's workers runs the user's code.
"""

from __future__ import annotations

import contextlib
import re
import sys
import traceback

from dsrun.errors import DsrunError, PipelineError
from dsrun.net.messages.data import Failure

_LONGEST_TEXT = 100_000
# Raised in a loop or a generator, these would end the epoch in silence.
_NEVER_REBUILT = (StopIteration, StopAsyncIteration)
# This finds the line of a traceback at which torch began to set up a GPU.
_STARTS_CUDA = re.compile(r'torch/cuda/__init__\.py", line \d+, in _lazy_init')


class LeftBehindError(PipelineError):
    """A runner has used something of the user's `module` that the trainer did not send."""

    def __init__(self, text: str, module: str = "") -> None:
        super().__init__(text)
        self.module = module


def describe(error: BaseException, position: int = -1) -> Failure:
    """Turns an exception into a message.

    `position` is that of the sample that raised it, or -1. dsrun's own errors explain themselves,
    so they carry a traceback only if another exception caused them.
    """
    is_ours = isinstance(error, DsrunError)
    lines = traceback.format_exception(type(error), error, error.__traceback__)
    summary = traceback.format_exception_only(type(error), error)[-1].strip()
    return Failure(
        (str(error) if is_ours else summary)[:_LONGEST_TEXT],
        "" if is_ours and not error.__cause__ else "".join(lines)[-_LONGEST_TEXT:],
        [(kind.__module__, kind.__name__) for kind in type(error).__mro__],
        position,
        lacks=error.module if isinstance(error, LeftBehindError) else "",
    )


def rebuild(failure: Failure, what: str, where: str) -> PipelineError:
    """The exception to raise in the trainer for a failure of `what` on the worker `where`.

    It is a PipelineError. Where possible it is also of the original's type, or of the nearest base
    of that which this process has imported, so that the user's `except` still fits.
    """
    text = f"{what} failed on {where}: {failure.summary}"
    if _STARTS_CUDA.search(failure.traceback):
        text += (
            "\nThe service's workers use no GPU. Move the batch there in the training loop, or "
            "load it with torch's DataLoader and num_workers=0."
        )
    if failure.traceback:
        text += f"\n\nOn the worker:\n{failure.traceback}"
    for module, name in failure.types:
        kind = getattr(sys.modules.get(module), name, None)
        if not isinstance(kind, type) or not issubclass(kind, Exception):
            continue
        if issubclass(kind, (DsrunError, *_NEVER_REBUILT)) or kind is Exception:
            break
        with contextlib.suppress(Exception):  # Not every type can be made from a text.
            return _pipeline_error_of_type(kind, text)
    return PipelineError(text)


def _pipeline_error_of_type(kind: type[Exception], text: str) -> PipelineError:
    """An error with this text, of a new class that derives from PipelineError and `kind`.

    That class can't be imported, so the error pickles as a plain PipelineError.
    """
    members = {
        "__module__": PipelineError.__module__,
        "__str__": lambda self: text,
        "__reduce__": lambda self: (PipelineError, (text,)),
    }
    # TensorFlow's errors take a node and an operation before their text.
    is_tensorflows = kind.__module__.startswith("tensorflow.")
    arguments = (None, None, text) if is_tensorflows else (text,)
    return type(PipelineError.__name__, (PipelineError, kind), members)(*arguments)
