"""Files that a pipeline reads: which ones, how large, and what relative names mean."""

from __future__ import annotations

import itertools
import logging
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dsrun.frameworks.tensorflow.graph.nodes import (
    GraphDef,
    Node,
    const,
    function_output,
    make,
    walk,
)
from dsrun.frameworks.tensorflow.plan.common.operations import Functions, is_a

log = logging.getLogger("dsrun")

# For each operation, the input that is a path.
READERS = {"InitializeTableFromTextFileV2": 1} | dict.fromkeys([
    "TFRecordDataset", "TFRecordDatasetV2", "TextLineDataset", "CSVDataset", "CSVDatasetV2",
    "LoadDataset", "FixedLengthRecordDataset", "FixedLengthRecordDatasetV2", "ReadFile",
    "MatchingFiles", "MatchingFilesDataset", "SnapshotChunkDataset", "ListSnapshotChunksDataset",
], 0)  # fmt: skip
_PATH_INPUTS = {
    **READERS,
    **dict.fromkeys(["CacheDataset", "CacheDatasetV2", "SnapshotDatasetV2", "SqlDataset"], 1),
    "WriteFile": 0,
}
_NOT_RELATIVE = r"|/\C*|[a-zA-Z][a-zA-Z0-9+.-]*://\C*"  # Empty means "in memory" to a cache.
_GLOB = re.compile(rb"[*?[\\]")
# Spellings of the root, the patterns that don't get each, and what takes its place in the results.
# TensorFlow puts "./" before the matches of a pattern whose first name has a wildcard.
_MARKS = (
    ("/.././../", r"[^*?[\\]*(/\C*)?", "./"),
    ("/./.././", _NOT_RELATIVE, ""),
)
_LONGEST_PATH = 4096
_CHECKED_PER_LIST = 64
_MOST_MEASURED = 1024


def _strings(node: Node) -> np.ndarray:
    is_text = node.op == "Const" and node.attrs["dtype"].type == tf.string
    return node.value.reshape(-1) if is_text else np.empty(0, object)


def _size(path: bytes) -> int | None:
    try:
        return tf.io.gfile.stat(path).length if 0 < len(path) < _LONGEST_PATH else None
    except (tf.errors.OpError, ValueError):
        return None


def are_smaller(reader: Node, limit_bytes: int) -> bool:
    """Whether the reader's input lists files that together stay under the limit."""
    return len(_listed(reader)) <= _MOST_MEASURED and listed_bytes(reader) < limit_bytes


def listed_bytes(reader: Node) -> float:
    """About how large the files are that the reader's input lists. Infinite if none is found."""
    names = _listed(reader)
    measured = _spread(names, _MOST_MEASURED)
    found = [size for size in map(_size, measured) if size is not None]
    return sum(found) * len(names) / len(measured) if found else math.inf


def _listed(reader: Node) -> list[bytes]:
    lists = [node for node in walk(reader.inputs[0]) if is_a(node, "TensorSlice", "Tensor")]
    return [name for node in lists for column in node.inputs for name in _strings(column)]


def _spread(names: Sequence[bytes] | np.ndarray, count: int) -> list[bytes]:
    """About `count` names from all over a list. Each URL costs a round trip, so of those a few."""
    picked = [*names[:: -(-len(names) // max(count, 1)) or 1], *names[-1:]]
    urls = [name for name in picked if b"://" in name]
    by_store = {tuple(url.split(b"/", 3)[:3]): url for url in urls}
    kept = {*urls[:1], *urls[len(urls) // 2 :][:1], *by_store.values()}
    return [name for name in dict.fromkeys(picked) if b"://" not in name or name in kept]


def sample(root: Node, functions: Functions) -> list[bytes]:
    """Absolute paths, from all over each list, that workers must be able to read."""
    nodes = walk(root)
    reads = any(READERS.keys() & functions.ops(node) for node in nodes)
    tolerant = any(is_a(node, "IgnoreErrors") for node in nodes)
    found: list[bytes] = []
    for node in nodes:
        for names, certain in _lists(node, reads):
            picked = _spread(names, _CHECKED_PER_LIST)
            # What the trainer can't read either may be no path, or one that is meant to be skipped.
            found += [n for n in picked if (certain and not tolerant) or _size(n) is not None]
    folder = os.getcwdb()
    return list(dict.fromkeys(n if b"://" in n else os.path.join(folder, n) for n in found))


def are_here(reader: Node, functions: Functions) -> bool:
    """Whether the files that it lists are on a file system of this host."""
    found = sample(reader, functions)
    return bool(found) and all(map(os.path.isfile, found))


def read_by(root: Node, functions: Functions) -> list[bytes]:
    """As `sample`, but none of a list that is only passed on."""
    is_reader = (n.op in READERS or READERS.keys() & functions.ops(n) for n in walk(root))
    return sample(root, functions) if any(is_reader) else []


def _lists(node: Node, reads: bool) -> Iterator[tuple[np.ndarray, bool]]:
    if node.op in READERS and not is_a(node, "MatchingFiles"):
        yield _strings(node.inputs[READERS[node.op]]), True
    elif is_a(node, "Cache"):
        yield (
            np.array([name + b".index" for name in _strings(node.inputs[1]) if name], object),
            False,  # The trainer may have yet to write it.
        )
    elif reads and is_a(node, "TensorSlice", "Tensor"):
        for column in node.inputs:
            yield _strings(column), "is_files" in node.attrs and node.attrs["is_files"].b


def anchor(graph: GraphDef, folder: bytes) -> None:
    """Make relative paths start at this folder.

    That is done where a path is opened, since it may be computed, and so that elements which hold
    a path keep their value.
    """
    _anchor(graph.node, {}, lambda name, op: name, folder)
    for function in graph.library.function:
        _anchor(function.node_def, function.ret, function_output, folder)


def _anchor(nodes: Any, results: Any, output: Callable[[str, str], str], folder: bytes) -> None:
    folder, numbers = os.path.join(folder, b""), itertools.count()

    def add(node: Node, *inputs: str) -> str:
        name = f"dsrun_anchor_{next(numbers)}"
        nodes.add(name=name, op=node.op, input=inputs, attr=node.attrs)
        return output(name, node.op)

    def prefixed(path: str, prefix: bytes, unless: str) -> str:
        matches = add(make("StaticRegexFullMatch", pattern=unless), path)
        joined = add(make("Add", T=tf.string), add(const(prefix, tf.string)), path)
        return add(make("SelectV2", T=tf.string), matches, path, joined)

    for reader in [node for node in nodes if node.op in _PATH_INPUTS]:
        index = _PATH_INPUTS[reader.op]
        if reader.op != "MatchingFiles":
            reader.input[index] = prefixed(reader.input[index], folder, _NOT_RELATIVE)
            continue
        # The names that it finds lose the folder again. A mark tells which of them were given it.
        literal, depth = _GLOB.sub(rb"\\\g<0>", folder[1:]), folder.count(b"/") - 1
        if literal != folder[1:]:
            log.warning(
                "The name of this folder has one of *?[\\, so in a pipeline matching_files finds "
                "nothing for a pattern with ./ or ../ in it. Rename the folder, or avoid those."
            )
        found = stripped = output(reader.name, reader.op)
        users = list(nodes)
        for mark, unless, start in _MARKS:
            reader.input[index] = prefixed(reader.input[index], mark.encode() + literal, unless)
            added = f"^{re.escape(mark)}([^/]*/){{{depth}}}"
            stripped = add(make("StaticRegexReplace", pattern=added, rewrite=start), stripped)
        for user in users:
            user.input[:] = [stripped if each == found else each for each in user.input]
        results.update({name: stripped for name, each in results.items() if each == found})
