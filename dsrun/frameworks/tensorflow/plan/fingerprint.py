"""Tells whether two ranks built the same pipeline, whatever names, seeds and tuning it got."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Mapping

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph.nodes import AttrValue, Library, Node, walk
from dsrun.frameworks.tensorflow.plan import constants, seeds
from dsrun.frameworks.tensorflow.plan.operations import Kind, argument, is_a, kind_of
from dsrun.frameworks.tensorflow.plan.python_identity import identity

_IGNORED = frozenset(
    {"seed", "seed2", "metadata", "shared_name", "container", "debug_name", "config_proto",
     "serialized_options"}
)  # fmt: skip


def shard_indices(root: Node) -> list[int]:
    return [argument(node, 2) for node in walk(root) if is_a(node, "Shard")]


def fingerprint(root: Node, library: Library, python: Mapping[bytes, object]) -> str:
    """Shard indices are left out, so that ranks which shard by rank meet and can be told so."""

    @functools.cache
    def of_function(name: str) -> bytes:
        nodes = library[name].node_def
        unseeded = [n for n in nodes if not re.search(r"(^|/)seed2?(_\d+)?$", n.name)]
        return _digest(*sorted(describe(node.op, node.attr) for node in unseeded))

    def describe(op: str, attrs: Mapping[str, AttrValue]) -> bytes:
        parts = [of_function(op) if op in library else op.encode()]
        for key, value in sorted(attrs.items()):
            if value.HasField("func") or value.list.func:
                parts += [of_function(f.name) for f in value.list.func or [value.func]]
            elif key == "token" and value.s in python:  # Tokens are numbered in order of creation.
                parts.append(identity(python[value.s]))
            elif key not in _IGNORED and not key.startswith("_"):
                parts += [key.encode(), value.SerializeToString(deterministic=True)]
        return _digest(*parts)

    known: dict[Node, bytes] = {}
    for node in walk(root):
        if constant := constants.large(node):
            known[node] = constant.name.encode()
            continue
        is_handle = node.op == "Const" and node.attrs["dtype"].type == tf.resource
        inputs = [known[other] for other in (*_telling_inputs(node), *node.controls)]
        known[node] = b"" if is_handle else _digest(describe(node.op, node.attrs), *inputs)
    return known[root].hex()


def _telling_inputs(node: Node) -> tuple[Node, ...]:
    if is_a(node, "Random"):
        return ()
    if is_a(node, "Shard"):
        return node.inputs[:2]
    # A table's content is exported in an order that differs from process to process.
    if node.op in ("LookupTableImportV2", "AssignVariableOp") or is_a(node, "Prefetch"):
        return node.inputs[:1]
    if seeds.is_seeded_op(node):
        return node.inputs[:1]
    if kind_of(node.op) in (Kind.MAP, Kind.EXPAND) and "Targuments" in node.attrs:
        return node.inputs[: 1 + len(node.attrs["Targuments"].list.type)]  # The rest is tuning.
    return node.inputs


def _digest(*parts: bytes) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8, "big"))
        digest.update(part)
    return digest.digest()
