"""The large constants of graphs. Each crosses the network once, not once per epoch."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import tensors
from dsrun.frameworks.tensorflow.private import register_callback
from dsrun.frameworks.tensorflow.runner.callbacks import CONSTANT
from dsrun.net.arrays import aligned_bytes, aligned_copy
from dsrun.net.channel import Channel
from dsrun.net.messages.data import ConstantValue, NeedConstant

# Ranks that share a stream all offer its constants. One that stalls holds up the others this long.
_TURN_S = 10.0

_by_name: weakref.WeakValueDictionary[str, np.ndarray] = weakref.WeakValueDictionary()
register_callback(CONSTANT, lambda name: _by_name[name.decode()])


def hold(name: str, value: ConstantValue, content: bytes | memoryview) -> np.ndarray:
    """Graphs in this process can fetch the constant for as long as the result lives."""
    dtype = tf.as_dtype(value.dtype)
    if not tensors.is_plain(dtype):
        return _by_name.setdefault(name, tensors.boxed(bytes(content)))
    numbers = np.frombuffer(content, dtype.as_numpy_dtype).reshape(value.shape)
    return _by_name.setdefault(name, aligned_copy(numbers))


class ConstantStore:
    """Holds them by digest until the runner ends. Graphs adopt the arrays without a copy."""

    def __init__(self) -> None:
        self._arrays: dict[str, np.ndarray] = {}
        self._receiving = threading.Lock()

    def complete(self, names: Sequence[str], channel: Channel) -> None:
        """Ask the trainer for those that are not here."""
        if self._arrays.keys() >= set(names):
            return
        has_turn = self._receiving.acquire(timeout=_TURN_S)
        try:
            for name in names:
                if name not in self._arrays:
                    channel.send(NeedConstant(name))
                    self._arrays[name] = _by_name.setdefault(name, _read(channel))
        finally:
            if has_turn:
                self._receiving.release()


def _read(channel: Channel) -> np.ndarray:
    value = channel.receive(ConstantValue)
    dtype, (size,) = tf.as_dtype(value.dtype), channel.sizes
    if not tensors.is_plain(dtype):
        return tensors.boxed(channel.read(size))
    block = aligned_bytes(size)
    channel.read_into(block)
    return block.view(dtype.as_numpy_dtype).reshape(value.shape)
