"""A runner that checks a pipeline's files where some are URLs, which only TensorFlow can open."""

from __future__ import annotations

import contextlib
import os

import tensorflow as tf

from dsrun.net.channel import Channel
from dsrun.net.local import LocalChannel
from dsrun.net.messages.data import CheckedFiles, CheckFiles
from dsrun.worker.runner import WorkerLink


def main(control: LocalChannel, to_coordinator: LocalChannel) -> None:
    if isinstance(channel := next(WorkerLink(control, to_coordinator).orders(), None), Channel):
        with contextlib.suppress(OSError):  # The trainer has gone.
            paths = channel.receive(CheckFiles).paths
            channel.send(CheckedFiles(next((path for path in paths if not _can_read(path)), None)))


def _can_read(path: str) -> bool:
    if "://" not in path:
        return os.access(path, os.R_OK)
    try:
        return tf.io.gfile.exists(os.fsencode(path))
    except tf.errors.OpError:
        return False
