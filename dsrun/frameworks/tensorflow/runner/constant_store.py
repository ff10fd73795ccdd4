"""A worker's store of large constants. Each crosses the network once, not once per epoch."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import tensors
from dsrun.net.aligned import aligned_bytes
from dsrun.net.channel import Channel

# Long enough to span the gap between two epochs of one pipeline.
_LIFETIME_S = 300.0
# Ranks that share a stream all offer its constants. One that stalls holds up the others this long.
_TURN_S = 10.0


class Constants:
    def __init__(self) -> None:
        self._arrays: dict[str, tuple[float, np.ndarray]] = {}
        self._receiving = threading.Lock()

    def get(self, name: bytes) -> np.ndarray:
        """What the graph calls. TensorFlow adopts the array without a copy."""
        return self._touch(name.decode())

    def _touch(self, name: str) -> np.ndarray:
        array = self._arrays[name][1]
        self._arrays[name] = time.monotonic(), array
        return array

    def complete(self, names: Sequence[str], channel: Channel) -> None:
        """Ask the trainer for those that are not here."""
        if not self._missing(names):
            return
        has_turn = self._receiving.acquire(timeout=_TURN_S)
        try:
            for name in self._missing(names):
                channel.send({"wanted": name})
                array = _read(channel, channel.receive())
                self._arrays[name] = time.monotonic(), array
        finally:
            if has_turn:
                self._receiving.release()

    def _missing(self, names: Sequence[str]) -> list[str]:
        self.keep(names)
        return [name for name in names if name not in self._arrays]

    def keep(self, names: Sequence[str]) -> None:
        for name in names:
            with contextlib.suppress(KeyError):
                self._touch(name)

    def expire(self) -> None:
        for name, (used_at, _) in self._arrays.copy().items():
            if time.monotonic() - used_at > _LIFETIME_S:
                del self._arrays[name]


def _read(channel: Channel, header: Mapping[str, Any]) -> np.ndarray:
    dtype, (size,) = tf.as_dtype(header["type"]), header["sizes"]
    if not tensors.is_plain(dtype):
        return tensors.boxed(channel.read(size))
    block = aligned_bytes(size)
    channel.read_into(block)
    return block.view(dtype.as_numpy_dtype).reshape(header["shape"])
