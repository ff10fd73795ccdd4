"""Tells whether two trainer processes (*ranks*) built the same pipeline.

A *fingerprint* is a digest of the pipeline's operations, data and Python code. It leaves out the
names of nodes, seeds, and *tuning*, such as buffer sizes and num_parallel_calls. A stream's saved
positions hold it, so it must never change for a given pipeline.

Pickles of a Python function differ from process to process. So what counts here is its code, and
the values that it names: `options.folder` counts where the code mentions `folder`, and
`options.rank` does not unless the code mentions `rank`.
"""

from __future__ import annotations

import collections
import functools
import hashlib
import os
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph.nodes import AttrValue, Library, Node, walk
from dsrun.frameworks.tensorflow.plan.common import operations, seeds, serialization
from dsrun.frameworks.tensorflow.plan.common.operations import Kind, argument, is_a, kind_of
from dsrun.frameworks.tensorflow.runner.common.python_state import IMPLIED, PLAIN, attributes_of

# Attributes that don't count, since they hold seeds, generated names or options.
_IGNORED = frozenset(
    {"seed", "seed2", "metadata", "shared_name", "container", "debug_name", "config_proto",
     "serialized_options"}
)  # fmt: skip

# Objects of these types are known by their name. Any other is known by its type.
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType, np.ufunc)


def shard_indices(root: Node) -> list[int]:
    """The index that each shard() of the pipeline keeps."""
    return [argument(node, 2) for node in walk(root) if is_a(node, "Shard")]


def fingerprint(root: Node, library: Library, python: Mapping[bytes, object]) -> str:
    """The pipeline's fingerprint.

    `python` has its Python functions, by the tokens under which the graph calls them.

    The index of a shard() is left out. Ranks that each shard by their own rank and yet ask to share
    one stream are thus matched with each other, and can be told of that mistake.
    """

    @functools.cache
    def of_function(name: str) -> bytes:
        """A digest of a graph function's nodes, in any order, less those that hold seeds."""
        nodes = library[name].node_def
        unseeded = [n for n in nodes if not re.search(r"(^|/)seed2?(_\d+)?$", n.name)]
        return _digest(*sorted(describe(node.op, node.attr) for node in unseeded))

    def describe(op: str, attrs: Mapping[str, AttrValue]) -> bytes:
        """A digest of one operation and its attributes. A function counts by its content."""
        parts = [of_function(op) if op in library else op.encode()]
        for key, value in sorted(attrs.items()):
            if value.HasField("func") or value.list.func:
                parts += [of_function(f.name) for f in value.list.func or [value.func]]
            elif key == "token" and value.s in python:  # Tokens are numbered in order of creation.
                parts.append(python_identity(python[value.s]))
            elif key not in _IGNORED and not key.startswith("_"):
                parts += [key.encode(), value.SerializeToString(deterministic=True)]
        return _digest(*parts)

    known: dict[Node, bytes] = {}
    for node in walk(root):
        # A large constant's name is already a digest of its content.
        if constant := serialization.large(node):
            known[node] = constant.name.encode()
            continue
        # The handle of a resource, such as a cache's memory, differs from process to process.
        is_handle = node.op == "Const" and node.attrs["dtype"].type == tf.resource
        inputs = [known[other] for other in (*_inputs_that_count(node), *node.controls)]
        known[node] = b"" if is_handle else _digest(describe(node.op, node.attrs), *inputs)
    return known[root].hex()


def _inputs_that_count(node: Node) -> tuple[Node, ...]:
    """The node's inputs, without seeds, tuning, and what differs from process to process."""
    if is_a(node, "Random"):  # Its inputs are seeds.
        return ()
    if is_a(node, "Shard"):  # The third input is the index.
        return node.inputs[:2]
    # The values of tables and variables don't count, nor does a prefetch's buffer size. A table's
    # content is exported in an order that differs from process to process.
    if node.op in ("LookupTableImportV2", "AssignVariableOp") or is_a(node, "Prefetch"):
        return node.inputs[:1]
    if seeds.is_seeded_op(node):  # A shuffle, whose buffer size and seeds don't count.
        return node.inputs[:1]
    if kind_of(node.op) in (Kind.MAP, Kind.EXPAND) and operations.has_function(node):
        return node.inputs[: operations.first_tuning_input(node)]  # The rest is tuning.
    return node.inputs


def _digest(*parts: bytes) -> bytes:
    """Hashes the parts. Each comes with its length, so that their boundaries count too."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8, "big"))
        digest.update(part)
    return digest.digest()


def python_identity(function: Any) -> bytes:
    """A digest of a function's code and of the values that it can reach, alike in all processes.

    The search follows an attribute or a global only once some code that it has met mentions that
    name. So it goes over the objects again whenever it has learnt new names.
    """
    digest = hashlib.sha256()
    # The names met so far, in order. They start with those that code calls unnamed, like __call__.
    names = dict.fromkeys(IMPLIED)
    # Each object's attributes or globals, with how many of `names` have been looked up in them.
    holders: list[tuple[dict[str, Any], int]] = []
    seen: dict[int, Any] = {}  # It holds the values, so that no id is used twice.
    waiting = collections.deque([function])
    while waiting:
        while waiting:
            value = waiting.popleft()
            if (content := _plain_content(value)) is not None:
                digest.update(hashlib.sha256(content).digest())
            elif id(value) not in seen:
                seen[id(value)] = value
                if isinstance(value, types.CodeType):
                    names.update(dict.fromkeys(value.co_names))
                waiting.extend(_parts(value))
                holders += [(attributes, 0) for attributes in attributes_of(value)]
        known = list(names)
        for attributes, asked in holders:
            waiting.extend(attributes[name] for name in known[asked:] if name in attributes)
        holders = [(attributes, len(known)) for attributes, _ in holders]
    return digest.digest()


def _plain_content(value: Any) -> bytes | None:
    """The bytes that stand for a value which needs no further search, or None for any other.

    Of a set, only the items of a PLAIN type (numbers, strings and the like) count.
    """
    if type(value) in PLAIN or isinstance(value, np.generic):
        return repr(value).encode()
    if isinstance(value, os.PathLike):
        return os.fsencode(value)
    if isinstance(value, (set, frozenset)):
        return repr(sorted(repr(item) for item in value if type(item) in PLAIN)).encode()
    if isinstance(value, (list, tuple)) and PLAIN.issuperset(map(type, value)):
        return repr(list(value)).encode()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return hashlib.sha256(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data).digest()
    return None


def _parts(value: Any) -> Iterator[Any]:
    """The values that an object consists of, other than its attributes, in a fixed order."""
    yield getattr(value, "__name__", "") if isinstance(value, _NAMED) else type(value)
    if isinstance(value, types.FunctionType):
        yield from (value.__code__, value.__defaults__, value.__kwdefaults__)
        for cell in value.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # Not assigned yet.
                yield None
    elif isinstance(value, types.CodeType):
        yield from (value.co_code, value.co_names, value.co_consts)
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, (private.GeneratorState, private.EagerFunc)):
        yield private.wrapped_by(value)
    elif isinstance(value, (list, tuple)):
        yield from value
    elif isinstance(value, dict):  # Sorted, since a dict filled from a set has no fixed order.
        keys = sorted((key for key in value if type(key) in PLAIN), key=repr)
        yield from (keys, [value[key] for key in keys])
    elif isinstance(value, np.ndarray):
        yield value.tolist()
    elif isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value):
        yield None if value.dtype in (tf.resource, tf.variant) else value.numpy()
