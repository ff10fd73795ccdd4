"""Finds the files that a pipeline reads, measures them, and fixes what relative names mean.

A graph does not say which of its strings are paths, so much of this works on the strings in its
constants, and on whether the trainer finds files of those names. An argument called `reader` is a
step, such as an interleave, whose function opens the files that its input lists. `anchor` rewrites
a graph so that workers, whatever their working directory, open the files that the trainer would.
"""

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

# The operations that read files, each with the index of the input that holds the path.
READERS = {"InitializeTableFromTextFileV2": 1} | dict.fromkeys([
    "TFRecordDataset", "TFRecordDatasetV2", "TextLineDataset", "CSVDataset", "CSVDatasetV2",
    "LoadDataset", "FixedLengthRecordDataset", "FixedLengthRecordDatasetV2", "ReadFile",
    "MatchingFiles", "MatchingFilesDataset", "SnapshotChunkDataset", "ListSnapshotChunksDataset",
], 0)  # fmt: skip
# The same for all operations that take a path, including those that write.
_PATH_INPUTS = {
    **READERS,
    **dict.fromkeys(["CacheDataset", "CacheDatasetV2", "SnapshotDatasetV2", "SqlDataset"], 1),
    "WriteFile": 0,
}
# Matches an empty string (which means "in memory" to a cache), an absolute path or a URL. This is
# RE2's syntax, in which \C is any byte.
_NOT_RELATIVE = r"|/\C*|[a-zA-Z][a-zA-Z0-9+.-]*://\C*"
_GLOB = re.compile(rb"[*?[\\]")
# A *mark* is an odd spelling of "/". `_anchor` begins the folder with one when it puts that before
# a glob pattern, so it can later tell which of the matches must lose the folder again. Each row has
# a mark, the patterns that don't get it, and what replaces mark and folder in a match. The first
# row is for a pattern whose first name has a wildcard, such as "*.txt", since TensorFlow puts "./"
# before the matches of those. The second is for all other relative patterns.
_MARKS = (
    ("/.././../", r"[^*?[\\]*(/\C*)?", "./"),
    ("/./.././", _NOT_RELATIVE, ""),
)
_LONGEST_PATH = 4096
_CHECKED_PER_LIST = 64  # About how many names `sample` takes from each list.
_MOST_MEASURED = 1024  # About how many files are asked for their size, at most.


def reads_files(node: Node, functions: Functions) -> bool:
    """Whether the node's functions open files."""
    return not functions.ops(node).isdisjoint(READERS)


def _strings(node: Node) -> np.ndarray:
    """The values of a constant of strings. For any other node there are none."""
    is_text = node.op == "Const" and node.attrs["dtype"].type == tf.string
    return node.value.reshape(-1) if is_text else np.empty(0, object)


def _size(path: bytes) -> int | None:
    """A file's size in bytes, or None if this process finds no such file."""
    try:
        return tf.io.gfile.stat(path).length if 0 < len(path) < _LONGEST_PATH else None
    except (tf.errors.OpError, ValueError):
        return None


def are_smaller(reader: Node, limit_bytes: int) -> bool:
    """Whether the reader's input lists files that together stay under the limit.

    A list that is too long to measure in full counts as too large.
    """
    return len(_listed_names(reader)) <= _MOST_MEASURED and listed_bytes(reader) < limit_bytes


def listed_bytes(reader: Node) -> float:
    """About how large the files are that the reader's input lists. Infinite if none is found."""
    names = _listed_names(reader)
    measured = _sample_of(names, _MOST_MEASURED)
    found = [size for size in map(_size, measured) if size is not None]
    return sum(found) * len(names) / len(measured) if found else math.inf


def _listed_names(reader: Node) -> list[bytes]:
    """All strings in the in-memory sources before a reader."""
    lists = [node for node in walk(reader.inputs[0]) if is_a(node, "TensorSlice", "Tensor")]
    return [name for node in lists for column in node.inputs for name in _strings(column)]


def _sample_of(names: Sequence[bytes] | np.ndarray, count: int) -> list[bytes]:
    """About `count` names, spread evenly over a list, and its last one.

    Checking a URL costs a network round trip. So of the URLs among those, only the first, the
    middle one, and one for each host or bucket are kept.
    """
    picked = [*names[:: -(-len(names) // max(count, 1)) or 1], *names[-1:]]
    urls = [name for name in picked if b"://" in name]
    by_store = {tuple(url.split(b"/", 3)[:3]): url for url in urls}
    kept = {*urls[:1], *urls[len(urls) // 2 :][:1], *by_store.values()}
    return [name for name in dict.fromkeys(picked) if b"://" not in name or name in kept]


def sample(root: Node, functions: Functions) -> list[bytes]:
    """Some of the files that the pipeline reads, as absolute paths, from all over each list.

    Each worker is asked whether it can read these before the pipeline runs.
    """
    nodes = walk(root)
    reads = any(reads_files(node, functions) for node in nodes)
    tolerant = any(is_a(node, "IgnoreErrors") for node in nodes)
    found: list[bytes] = []
    for node in nodes:
        for names, certain in _path_lists(node, reads):
            picked = _sample_of(names, _CHECKED_PER_LIST)
            # A name that the trainer can't find is left out if it may be no path at all, or if the
            # pipeline ignores errors and so may be meant to skip it.
            found += [n for n in picked if (certain and not tolerant) or _size(n) is not None]
    folder = os.getcwdb()
    return list(dict.fromkeys(n if b"://" in n else os.path.join(folder, n) for n in found))


def are_here(reader: Node, functions: Functions) -> bool:
    """Whether the files that it lists are on a file system of this host."""
    found = sample(reader, functions)
    return bool(found) and all(map(os.path.isfile, found))


def read_by(root: Node, functions: Functions) -> list[bytes]:
    """As `sample`, but empty if this part of the pipeline only passes names on and opens none."""
    is_reader = (n.op in READERS or reads_files(n, functions) for n in walk(root))
    return sample(root, functions) if any(is_reader) else []


def _path_lists(node: Node, reads: bool) -> Iterator[tuple[np.ndarray, bool]]:
    """The lists of a node's strings that may be paths, each with whether they surely are.

    `reads` says that some function of the pipeline opens files.
    """
    if node.op in READERS and not is_a(node, "MatchingFiles"):
        yield _strings(node.inputs[READERS[node.op]]), True
    elif is_a(node, "Cache"):
        # A cache's file is complete once its index exists, which may not be so yet.
        indices = [name + b".index" for name in _strings(node.inputs[1]) if name]
        yield np.array(indices, object), False
    elif reads and is_a(node, "TensorSlice", "Tensor"):
        for column in node.inputs:
            # Dataset.list_files marks its list with the attribute is_files.
            yield _strings(column), "is_files" in node.attrs and node.attrs["is_files"].b


def anchor(graph: GraphDef, folder: bytes) -> None:
    """Rewrites the graph, in place, so that its relative paths start at this folder.

    The folder is added at each operation that opens a path, and not to the constants. A path may be
    computed, and elements that hold a path must keep their value.
    """
    _anchor(graph.node, {}, lambda name, op: name, folder)
    for function in graph.library.function:
        _anchor(function.node_def, function.ret, function_output, folder)


def _anchor(nodes: Any, results: Any, output: Callable[[str, str], str], folder: bytes) -> None:
    """Anchors the paths in one list of NodeDefs: the graph's own, or a function's.

    `results` is the function's map from its outputs to tensors. `output` turns a node's name and
    operation into the text by which that list refers to its output.
    """
    folder, numbers = os.path.join(folder, b""), itertools.count()

    def add(node: Node, *inputs: str) -> str:
        """Appends a node with these inputs, and returns the text that refers to its output."""
        name = f"dsrun_anchor_{next(numbers)}"
        nodes.add(name=name, op=node.op, input=inputs, attr=node.attrs)
        return output(name, node.op)

    def prefixed(path: str, prefix: bytes, unless: str) -> str:
        """Adds nodes that put `prefix` before a path, unless that matches the pattern `unless`."""
        matches = add(make("StaticRegexFullMatch", pattern=unless), path)
        joined = add(make("Add", T=tf.string), add(const(prefix, tf.string)), path)
        return add(make("SelectV2", T=tf.string), matches, path, joined)

    for reader in [node for node in nodes if node.op in _PATH_INPUTS]:
        index = _PATH_INPUTS[reader.op]
        if reader.op != "MatchingFiles":
            reader.input[index] = prefixed(reader.input[index], folder, _NOT_RELATIVE)
            continue
        # MatchingFiles returns paths, which must be relative if its pattern was. So the pattern
        # gets a mark and the folder, with any wildcards in that escaped. Both are then stripped
        # from the matches, and all that read the matches are pointed at the stripped ones.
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
