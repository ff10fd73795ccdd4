"""Turns elements into arrays that can be sent, and those arrays back into elements.

`Transfer` builds the last stage of the graph that dsrun's own workers run, and its reverse in the
trainer's graph. `StockTransfer` does the same for TensorFlow's own tf.data service workers.
`SegmentCodec` encodes the messages of an *ordered* stream, in which the trainer sends inputs to a
*segment* (some steps of the pipeline that workers apply) and gets the results back.

Small elements travel several at a time, in a *pack* (see net.arrays). Most packs stack their
elements, as a batch does. A FLAT pack is for arrays of varying shapes. It joins each numeric
component's values end to end in one *run*, and has a table of each element's offsets and shapes.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Union

import msgspec
import numpy as np
import tensorflow as tf

from dsrun.errors import PipelineError
from dsrun.frameworks.tensorflow.graph import stages, tensors
from dsrun.frameworks.tensorflow.graph.nodes import Node, Specs, const, make, signature, types_of
from dsrun.frameworks.tensorflow.private import TensorProto, job_metadata
from dsrun.net import codec
from dsrun.net.arrays import FLAT
from dsrun.net.codec import Encoded
from dsrun.net.compression import Compressor
from dsrun.net.messages.data import Layout
from dsrun.net.messages.segments import Ask, Made, SegmentSpec

PACK_BYTES = 1 << 20  # The size that a pack of stacked elements aims at.
_SMALL_BYTES = 32 * 1024  # Larger elements are not stacked into packs.

Header = Union[Ask, Made]
_DECODER = msgspec.msgpack.Decoder(Header)


def element_bytes(specs: Specs) -> int:
    """The bytes in one element, counting only its numeric components of a fixed shape."""
    fixed = [s for s in specs if s.shape.is_fully_defined() and tensors.is_plain(s.dtype)]
    return sum(spec.shape.num_elements() * spec.dtype.size for spec in fixed)


def are_stackable(specs: Specs) -> bool:
    """Whether all components are numeric, and have a fixed shape that is not empty."""
    return all(tensors.is_plain(spec.dtype) and spec.shape.num_elements() for spec in specs)


def may_be_packed(specs: Specs) -> bool:
    """Whether such elements are likely small enough to be stacked into packs.

    A vector of unknown length, such as a sentence, counts as small. Any other component whose shape
    is not fully known, such as a decoded image, counts as large.
    """
    flat = all(spec.shape.is_fully_defined() or spec.shape.rank == 1 for spec in specs)
    return flat and element_bytes(specs) <= _SMALL_BYTES


def may_be_flattened(specs: Specs) -> bool:
    """Whether such elements fit a FLAT pack, whose table needs each array's rank to be known."""
    return all(spec.shape.rank is not None for spec in specs if tensors.is_plain(spec.dtype))


@dataclasses.dataclass(frozen=True)
class Transfer:
    """How the elements of one stream are turned into arrays, and back."""

    specs: tuple[tf.TensorSpec, ...]
    compression: str | None = None  # The user's choice. It is only kept here, for the readers.
    packing: str = ""  # TIMED, FLAT or PLANNED (see net.arrays). Empty if elements travel singly.

    @property
    def carriers(self) -> list[tf.DType]:
        """The types of the arrays in one message.

        A FLAT pack has its runs, then its table, and then a column for each serialized component.
        """
        types = types_of(self.rows)
        if self.packing != FLAT:
            return types
        numbers = [dtype for dtype in types if dtype != tf.string]
        return [*numbers, tf.int64, *[tf.string] * types.count(tf.string)]

    @property
    def whole(self) -> int:
        """How many of a FLAT pack's arrays are runs, which have no row for each element."""
        return len(list(filter(self._goes_as_it_is, self.specs))) if self.packing == FLAT else 0

    @property
    def rows(self) -> list[tf.TensorSpec]:
        """The specs of one element as it is sent, with a string for each serialized component."""
        return [spec if self._goes_as_it_is(spec) else stages.TEXT for spec in self.specs]

    def _goes_as_it_is(self, spec: tf.TensorSpec) -> bool:
        """Whether a component travels unchanged. The others are serialized into scalar strings."""
        if self.packing in ("", FLAT):
            return tensors.is_plain(spec.dtype)
        # A stacked component needs a fixed shape that is not empty: num_elements() is None for an
        # unknown shape, and TensorFlow's unbatch crashes on a size of 0.
        is_dense = tensors.is_plain(spec.dtype) or spec.dtype == tf.string
        return is_dense and bool(spec.shape.num_elements())

    def sending(self, dataset: Node) -> Node:
        """Adds a map that serializes the components which can't travel unchanged.

        The dataset may have more components than `specs`, such as the ids of its examples. Those
        come last, and pass as they are.
        """
        if all(map(self._goes_as_it_is, self.specs)):
            return dataset
        width = len(self.specs)
        return stages.mapped(
            dataset,
            [*self.rows, *dataset.specs[width:]],
            lambda *parts: [*self._each(parts, tensors.serialized), *parts[width:]],
        )

    def receiving(self, batches: Node, finish: Callable[[Node], Node]) -> Node:
        """Turns `batches`, which has the arrays of one message at a time, into the elements.

        `finish` lets the caller add stages that change no element, such as a prefetch. Where
        elements are packed, those stages see whole packs.
        """
        if not self.packing:
            return finish(stages.mapped(batches, self.specs, lambda *parts: self.restoring(parts)))
        if self.packing == FLAT:
            return self._unflattened(batches, finish)
        return self.restored(_unpacked(batches, self.rows, lambda *parts: parts, finish))

    def _unflattened(self, packs: Node, finish: Callable[[Node], Node]) -> Node:
        """Cuts FLAT packs back into elements, by the offsets and shapes in their tables."""
        numbers, whole = [spec for spec in self.rows if spec.dtype != tf.string], self.whole
        # A row of the table has one unused number, since TensorFlow can't unbatch empty rows. Then
        # it has the start, the size and the shape of each of the element's numeric components.
        widths = [1, *(width for spec in numbers for width in (1, 1, spec.shape.rank))]
        rows = [tf.TensorSpec([], tf.variant)] * whole + [tf.TensorSpec([sum(widths)], tf.int64)]
        rows += [stages.TEXT] * (len(self.specs) - whole)

        def spread(*parts: Node) -> list[Node]:
            """Gives each element of a pack a reference to the runs, so unbatch copies none."""
            count = stages.size_of(parts[whole], tf.int64)
            shape = make("Pack", count, N=1, T=tf.int64)
            held = (stages.held([run], [spec.dtype]) for run, spec in zip(parts, numbers))
            filled = [make("Fill", shape, one, T=tf.variant, index_type=tf.int64) for one in held]
            return [*filled, *parts[whole:]]

        def cut_out(*parts: Node) -> list[Node]:
            """Slices one element's arrays out of the runs, and parses its other components."""
            split = {"num_split": len(widths), "T": tf.int64, "Tlen": tf.int64}
            table = make("SplitV", parts[whole], const(widths), const(0, tf.int32), **split)
            arrays = []
            for index, spec in enumerate(numbers):
                start, size, shape = (table[3 * index + field] for field in (1, 2, 3))
                (run,) = stages.taken_out(parts[index], [spec.dtype])
                values = make("Slice", run, start, size, T=spec.dtype, Index=tf.int64)
                arrays.append(make("Reshape", values, shape, T=spec.dtype, Tshape=tf.int64))
            plain, strings = iter(arrays), iter(parts[whole + 1 :])
            carried = [next(plain if self._goes_as_it_is(s) else strings) for s in self.specs]
            return self.restoring(carried)

        elements = stages.mapped(_unpacked(packs, rows, spread, finish), self.specs, cut_out)
        # The prefetch keeps the slicing out of the thread that trains.
        return stages.prefetched(elements, 2)

    def restored(self, rows: Node) -> Node:
        """The reverse of `sending`."""
        if all(map(self._goes_as_it_is, self.specs)):
            return rows
        return stages.mapped(rows, self.specs, lambda *parts: self.restoring(parts))

    def restoring(self, carried: Sequence[Node]) -> list[Node]:
        """Parses the serialized components of one element."""
        return self._each(carried, tensors.parsed)

    def _each(self, parts: Sequence[Node], convert: tensors.Conversion) -> list[Node]:
        """Converts those components that don't travel unchanged."""
        return [
            part if self._goes_as_it_is(spec) else convert(part, spec.dtype)
            for part, spec in zip(parts, self.specs)
        ]


def _unpacked(packs: Node, rows: Specs, body: stages.Body, finish: Callable[[Node], Node]) -> Node:
    """Maps `body` over the packs, applies `finish`, and splits the packs into their rows."""
    # Packs differ in size, so the declared size of 1 is not true. That does no harm: it is used
    # only for the cardinality that unbatch derives.
    stacked = [tf.TensorSpec([1, *spec.shape], spec.dtype) for spec in rows]
    return stages.unbatched(finish(stages.mapped(packs, stacked, body)), rows)


@dataclasses.dataclass(frozen=True)
class StockTransfer:
    """How the elements of one job are sent by TensorFlow's worker, and restored here."""

    specs: tuple[tf.TensorSpec, ...]
    wants_compression: bool = False

    @property
    def compress(self) -> bool:
        """Whether the elements are compressed.

        An element that is a single variant, as a ragged tensor is, always must be. TensorFlow's
        worker assumes that any such element is a compressed one.
        """
        return self.wants_compression or types_of(self.specs) == [tf.variant]

    def metadata(self, element_spec: Any = None, *, endless: bool = False) -> bytes:
        """What TensorFlow's dispatcher stores with the dataset, for its readers."""
        return job_metadata(self.compress, element_spec, endless)

    def sending(self, dataset: Node) -> Node:
        """Adds the workers' last stage, which compresses each element, if that is needed."""
        if not self.compress:
            return dataset
        return stages.mapped(
            dataset,
            [tf.TensorSpec([], tf.variant)],
            lambda *parts: [make("CompressElement", *parts, input_types=types_of(self.specs))],
        )

    @property
    def carriers(self) -> list[tf.DType]:
        """The types of the arrays that `arrays_of` returns."""
        return [tf.string] if self.compress else [tensors.carrier(s.dtype) for s in self.specs]

    def arrays_of(self, element: Any) -> list[np.ndarray]:
        """Turns a worker's answer into the arrays that the trainer's graph is given."""
        if not self.compress:
            return list(map(_carried, element.uncompressed.tensors, types_of(self.specs)))
        variant = {"type_name": "tensorflow.data.CompressedElement", "metadata": element.compressed}
        proto = TensorProto(dtype=tf.variant.as_datatype_enum, variant_val=[variant])
        return [tensors.boxed(proto.SerializeToString())]

    def receiving(self, carried: Node, finish: Callable[[Node], Node]) -> Node:
        """Turns a dataset of what `arrays_of` returns into the elements. See Transfer.receiving."""

        def restore(*parts: Node) -> list[Node]:
            if not self.compress:
                return list(map(tensors.restored, parts, types_of(self.specs)))
            packed = tensors.restored(parts[0], tf.variant)
            element = make("UncompressElement", packed, **signature(self.specs))
            return element.outputs(len(self.specs))

        return finish(stages.mapped(carried, self.specs, restore))


def _carried(serialized: bytes, dtype: tf.DType) -> np.ndarray:
    """Turns a TensorProto from TensorFlow's worker into an array for the trainer's graph.

    That worker always puts numbers into `tensor_content`, so they can be viewed as an array. Other
    types stay serialized, and the graph parses them.
    """
    if not tensors.is_plain(dtype):
        return tensors.boxed(serialized)
    proto = TensorProto.FromString(serialized)
    shape = [dim.size for dim in proto.tensor_shape.dim]
    return np.frombuffer(proto.tensor_content, dtype.as_numpy_dtype).reshape(shape)


class SegmentCodec:
    """Encodes an ordered stream's requests (`Ask`) and answers (`Made`) as buffers.

    Each message is a header and a list of arrays. It uses no pickles, so the messages need not be
    signed with the service's key.
    """

    def __init__(self, specs: Sequence[SegmentSpec], compresses: bool = False) -> None:
        """`specs` describe the stream's segments, and give the types of each one's arrays.

        Only the trainer passes `compresses`. A worker compresses its answers outside of the codec.
        """
        self._compressor = Compressor("snappy" if compresses else None, is_local=False)
        self._dtypes = {
            kind: [[tf.as_dtype(t).as_numpy_dtype for t in types] for types in each]
            for kind, each in (
                (Ask, [spec.input_types for spec in specs]),
                (Made, [spec.types for spec in specs]),
            )
        }

    def encode(self, value: tuple[Header, Sequence[np.ndarray]]) -> Encoded:
        """Encodes a message. The first buffer is its header, and the others are its arrays."""
        header, (layout, buffers) = msgspec.msgpack.encode(value[0]), codec.encode_arrays(value[1])
        sent = [header, *self._compressor.apply(layout, buffers)]
        # `forms` says how each buffer was compressed, by its index, which the header shifts by one.
        forms = {number + 1: form for number, form in layout.forms.items()}
        return Encoded(Layout([len(header), *layout.lengths], layout.shapes, forms=forms), sent)

    def decode(self, encoded: Encoded) -> tuple[Header, list[np.ndarray]]:
        """The reverse of `encode`, for buffers that are no longer compressed."""
        layout, (first, *buffers) = encoded
        header = _DECODER.decode(first)
        # A message may hold several groups of arrays, each with one array for each component.
        dtypes = itertools.cycle(self._dtypes[type(header)][header.segment])
        rest = Encoded(Layout(layout.lengths[1:], layout.shapes), buffers)
        return header, codec.decode_arrays(rest, list(itertools.islice(dtypes, len(layout.shapes))))


def check_no_datasets(element_spec: Any, what: str) -> None:
    """Raises PipelineError if such elements hold datasets. `what` names them in the message."""
    if any(isinstance(spec, tf.data.DatasetSpec) for spec in tf.nest.flatten(element_spec)):
        raise PipelineError(
            f"{what} are datasets, as window() makes them, and those can't cross a network. Turn "
            "them into tensors first: flat_map(lambda w: w.batch(size))."
        )
