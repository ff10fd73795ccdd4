"""A short-lived process on a CPU host that checks whether a pipeline's files can be read there.

It is used where some of the paths are URLs, since only TensorFlow can open those.
"""

from __future__ import annotations

import contextlib
import os

import tensorflow as tf

from dsrun.net.channel import ENDINGS, Channel
from dsrun.net.local import LocalChannel
from dsrun.net.messages.data import CheckedFiles, CheckFiles
from dsrun.worker.runner import WorkerLink


def main(control: LocalChannel, to_coordinator: LocalChannel) -> None:
    """Answer one CheckFiles request, with the first path that can't be read if there is one.

    `control` leads to the worker that has started this process, and that hands it the trainer's
    channel.
    """
    if isinstance(channel := next(WorkerLink(control, to_coordinator).orders(), None), Channel):
        with contextlib.suppress(*ENDINGS):
            paths = channel.receive(CheckFiles).paths
            channel.send(next(filter(None, map(_refusal, paths)), CheckedFiles(None)))


def _refusal(path: str) -> CheckedFiles | None:
    """The answer for a path that can't be read here, or None if it can."""
    try:
        if tf.io.gfile.exists(os.fsencode(path)) if "://" in path else os.access(path, os.R_OK):
            return None
    except tf.errors.UnimplementedError:
        return CheckedFiles(
            path,
            f"Its TensorFlow has no file system for {path.partition('://')[0]}://. Install the "
            "plug-in there, and start the service with --import, as in --import tensorflow_io.",
        )
    except tf.errors.OpError as error:
        return CheckedFiles(path, error.message)
    return CheckedFiles(path)
