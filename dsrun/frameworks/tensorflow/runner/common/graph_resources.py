"""What a runner needs to run a graph: its large constants, and its operations' libraries.

A *runner* is the process that runs a pipeline's graph on a CPU host. The planner takes large
constants out of a graph, so that each crosses the network once and not once per epoch. In their
place the graph calls the Python callback CONSTANT with the constant's name. The content travels as
a *blob*: a buffer that is named by its digest, and that the runners of one host share in memory.
"""

from __future__ import annotations

import functools
import hashlib
import importlib
import mmap
import socket
import sys
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from dsrun.errors import PipelineError
from dsrun.frameworks.tensorflow.graph import tensors
from dsrun.frameworks.tensorflow.private import op_definition, register_callback
from dsrun.net.arrays import aligned_copy
from dsrun.net.authentication import NO_KEY
from dsrun.net.channel import Channel, check_signed
from dsrun.net.messages.data import ConstantValue, NeedConstant
from dsrun.worker import blob_store

CONSTANT = "dsrun_constant"
_by_name: weakref.WeakValueDictionary[str, np.ndarray] = weakref.WeakValueDictionary()
register_callback(CONSTANT, lambda name: _by_name[name.decode()])


def constant_name(content: Any, dtype: int, shape: list[int]) -> str:
    """The digest by which a constant is known."""
    digest = hashlib.sha256(content)
    digest.update(repr([dtype, shape]).encode())
    return digest.hexdigest()[:32]


def hold_constant(name: str, value: ConstantValue, content: bytes | memoryview) -> np.ndarray:
    """Make a constant's array, and return it. Graphs can fetch it while the caller holds it.

    A constant that is not of plain numbers, such as one of strings, stays in its serialized form,
    which the graph parses.
    """
    dtype = tf.as_dtype(value.dtype)
    if not tensors.is_plain(dtype):
        return _by_name.setdefault(name, tensors.boxed(bytes(content)))
    numbers = np.frombuffer(content, dtype.as_numpy_dtype).reshape(value.shape)
    # A memoryview lies in a blob, whose memory is aligned, so TensorFlow can use it without a copy.
    is_adoptable = isinstance(content, memoryview)
    return _by_name.setdefault(name, numbers if is_adoptable else aligned_copy(numbers))


class ConstantStore:
    """Holds a runner's constants until the runner ends. Graphs use the arrays without a copy."""

    def __init__(self, service_id: str) -> None:
        self._service_id = service_id
        self._arrays: dict[str, np.ndarray] = {}

    def complete(self, constants: Mapping[str, ConstantValue], channel: Channel) -> None:
        """Hold all of these constants. Any that this host lacks is fetched from the trainer."""
        for name, value in constants.items():
            if name not in self._arrays:
                blob, request = (name, value.size_bytes), NeedConstant(name)
                verify = functools.partial(_verify, name, value)
                content = blob_store.fetch(
                    channel, self._service_id, blob, request, ConstantValue, verify
                )
                self._arrays[name] = hold_constant(name, value, content)


def _verify(name: str, value: ConstantValue, memory: mmap.mmap, _: ConstantValue) -> bool:
    """Raise unless the content that the trainer has sent is that of this constant."""
    check_signed(constant_name(memory, value.dtype, value.shape), name)
    return True


def load_op_libraries(modules: Mapping[str, str], key: bytes) -> None:
    """Import the modules that define a graph's operations, and raise if one stays unknown.

    `modules` has the module of each operation, or "" where the trainer knows of none. `key` is the
    service's secret, which the trainer has had to prove unless it is NO_KEY.
    """
    for op, module in modules.items():
        if op_definition(op):
            continue
        package, problem = module.partition(".")[0], ""
        if module and key != NO_KEY:  # Without a key, anyone could choose what is imported.
            try:
                importlib.import_module(module)
            except Exception as error:
                problem = (
                    f"Importing {package} failed ({error!r}). "
                    f"Install it for {sys.executable} there. "
                )
        if not op_definition(op):
            raise PipelineError(
                f"Host {socket.gethostname()} does not know the operation {op}. {problem}"
                f"{'Or start' if problem else 'Start'} the service with --import "
                f"{package or 'MODULE'}, or with any module that loads the operation's library."
            )
