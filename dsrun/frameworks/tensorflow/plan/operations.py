"""What kind of operation each tf.data node is. An operation that is not listed is UNKNOWN."""

from __future__ import annotations

import enum
import functools
import re

from dsrun.frameworks.tensorflow.graph.nodes import Node


class Kind(enum.Enum):
    """The value says why the operation runs where it does."""

    SOURCE = "a source"
    MAP = "turns each element into one element"
    ELEMENTWISE = "looks at one element at a time"
    IGNORE_ERRORS = "drops the elements that fail"
    EXPAND = "turns each element into several"
    BATCH = "groups neighbours"
    REGROUP = "forms new batches"
    POSITIONAL = "picks elements by position"
    SHUFFLE = "changes only the order"
    REPEAT = "starts its input again"
    ZIP = "pairs elements by position"
    CONCATENATE = "joins streams"
    CHOOSE = "mixes streams"
    ORDERED = "depends on the elements before"
    CACHE = "stores elements"
    HINT = "changes no element"
    UNKNOWN = "is not known to keep its meaning when divided"


# Names are without "Dataset" and the version suffix.
_NAMES = {
    Kind.SOURCE: "Range TensorSlice Tensor SparseTensorSlice List Random CSV TFRecord TextLine "
    "FixedLengthRecord Load MatchingFiles SnapshotChunk ListSnapshotChunks Generator",
    Kind.MAP: "Map ParallelMap",
    Kind.ELEMENTWISE: "Filter ParallelFilter ParseExample",
    Kind.IGNORE_ERRORS: "IgnoreErrors",
    Kind.EXPAND: "FlatMap Interleave ParallelInterleave LegacyParallelInterleave Unbatch",
    Kind.BATCH: "Batch ParallelBatch PaddedBatch DenseToSparseBatch",
    Kind.REGROUP: "Rebatch GroupByWindow",
    Kind.POSITIONAL: "Take Skip Shard",
    Kind.SHUFFLE: "Shuffle",
    Kind.REPEAT: "Repeat",
    Kind.ZIP: "Zip",
    Kind.CONCATENATE: "Concatenate",
    Kind.CHOOSE: "DirectedInterleave",
    Kind.ORDERED: "Scan TakeWhile Unique Window SlidingWindow GroupByReducer ShuffleAndRepeat "
    "MapAndBatch",
    Kind.CACHE: "Cache",
    Kind.HINT: "Prefetch Options AssertCardinality",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}

STOP_EARLY = ("Take", "TakeWhile", "Zip", "DirectedInterleave")  # They may leave input unread.

_PUBLIC_NAMES = {
    "TensorSlice": "from_tensor_slices",
    "SparseTensorSlice": "from_sparse_tensor_slices",
    "Tensor": "from_tensors",
    "List": "from_list",
    "CSV": "CsvDataset",
    "TFRecord": "TFRecordDataset",
    "TextLine": "TextLineDataset",
    "FixedLengthRecord": "FixedLengthRecordDataset",
    "LegacyParallelInterleave": "interleave",
    "DenseToSparseBatch": "sparse_batch",
    "DirectedInterleave": "sample_from_datasets or choose_from_datasets",
    "Options": "with_options",
    "Generator": "from_generator",
    "PyFunc": "tf.numpy_function",
    "PyFuncStateless": "tf.numpy_function",
    "EagerPyFunc": "tf.py_function",
}


@functools.cache
def stem(op: str) -> str | None:
    """ "ParallelMap" for "ParallelMapDatasetV2"; None where the operation makes no dataset."""
    match = re.fullmatch(r"(\w+)Dataset(V\d+)?", op)
    return match[1] if match and op not in ("ReduceDataset", "SaveDataset") else None


def kind_of(op: str) -> Kind:
    if op == "ShuffleDatasetV2":  # It has no seeds that could be set.
        return Kind.UNKNOWN
    return _KINDS.get(stem(op) or "", Kind.UNKNOWN)


def is_dataset(node: Node) -> bool:
    return stem(node.op) is not None


def is_a(node: Node, *stems: str) -> bool:
    return stem(node.op) in stems


def sources_of(node: Node) -> list[Node]:
    """The datasets that a node reads, those that it captures or holds as elements included."""
    return [
        source
        for other in node.inputs
        for source in (sources_of(other) if other.op == "Pack" else [other])
        if is_dataset(source)
    ]


def public_name(op: str) -> str:
    """What users call the operation."""
    name = stem(op) or op
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.removeprefix("Parallel")).lower()
    return _PUBLIC_NAMES.get(name, words if stem(op) else op)


def argument(node: Node, index: int) -> int:
    return int(node.inputs[index].value)


def drop_remainder_index(batch: Node) -> int | None:
    """Where a batch that drops its remainder has that flag."""
    index = len(batch.inputs) - 1
    flagged = batch.op not in ("BatchDataset", "PaddedBatchDataset", "DenseToSparseBatchDataset")
    return index if flagged and argument(batch, index) else None
