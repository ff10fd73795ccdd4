"""How an element travels: the last stage on the workers, and its reverse in the trainer.

`Transfer` is for dsrun's own worker processes. `StockTransfer` is for elements as TensorFlow's own
workers send them. `SegmentCodec` puts an ordered stream's requests and answers on a channel.

Small elements travel several at a time, in a *pack* (see net.arrays). Most packs stack their
elements. A FLAT one is for arrays of varying shapes: it joins each component's values end to end in
one *run*, and has a table of each element's offsets and shapes.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Union

import msgspec
import numpy as np
import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import stages, tensors
from dsrun.frameworks.tensorflow.graph.nodes import Node, Specs, const, make, signature, types_of
from dsrun.frameworks.tensorflow.private import TensorProto, job_metadata
from dsrun.net import codec
from dsrun.net.arrays import FLAT
from dsrun.net.codec import Encoded
from dsrun.net.compression import Compressor
from dsrun.net.messages.data import Layout
from dsrun.net.messages.segments import Ask, Made, SegmentSpec

PACK_BYTES = 1 << 20
_SMALL_BYTES = 32 * 1024

Header = Union[Ask, Made]
_DECODER = msgspec.msgpack.Decoder(Header)


def element_bytes(specs: Specs) -> int:
    """The size of the numbers whose shape is fixed."""
    fixed = [s for s in specs if s.shape.is_fully_defined() and tensors.is_plain(s.dtype)]
    return sum(spec.shape.num_elements() * spec.dtype.size for spec in fixed)


def are_stackable(specs: Specs) -> bool:
    """Whether they are all numbers of a fixed shape that is not empty."""
    return all(tensors.is_plain(spec.dtype) and spec.shape.num_elements() for spec in specs)


def may_be_packed(specs: Specs) -> bool:
    """Whether elements are likely small. Those with an open size and more axes are often not."""
    flat = all(spec.shape.is_fully_defined() or spec.shape.rank == 1 for spec in specs)
    return flat and element_bytes(specs) <= _SMALL_BYTES


def may_be_flattened(specs: Specs) -> bool:
    return all(spec.shape.rank is not None for spec in specs if tensors.is_plain(spec.dtype))


@dataclasses.dataclass(frozen=True)
class Transfer:
    """How the elements of one stream are turned into arrays, and back."""

    specs: tuple[tf.TensorSpec, ...]
    compression: str | None = None
    packing: str = ""

    @property
    def carriers(self) -> list[tf.DType]:
        """The types of the arrays in one message."""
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
        """An element as it is sent."""
        return [spec if self._goes_as_it_is(spec) else stages.TEXT for spec in self.specs]

    def _goes_as_it_is(self, spec: tf.TensorSpec) -> bool:
        """Whether a component travels unchanged. The others are serialized into scalar strings."""
        if self.packing in ("", FLAT):
            return tensors.is_plain(spec.dtype)
        # An open shape has None for its size, and TensorFlow's unbatch crashes on a size of 0.
        is_dense = tensors.is_plain(spec.dtype) or spec.dtype == tf.string
        return is_dense and bool(spec.shape.num_elements())

    def sending(self, dataset: Node) -> Node:
        """The workers' last stage. Components beyond the stream's own pass as they are."""
        if all(map(self._goes_as_it_is, self.specs)):
            return dataset
        width = len(self.specs)
        return stages.mapped(
            dataset,
            [*self.rows, *dataset.specs[width:]],
            lambda *parts: [*self._each(parts, tensors.serialized), *parts[width:]],
        )

    def receiving(self, batches: Node, finish: Callable[[Node], Node]) -> Node:
        """The elements, in a graph that is given each batch's arrays.

        `finish` adds stages that change no element. On a packed stream they see whole packs.
        """
        if not self.packing:
            return finish(stages.mapped(batches, self.specs, lambda *parts: self.restoring(parts)))
        if self.packing == FLAT:
            return self._unflattened(batches, finish)
        return self.restored(_unpacked(batches, self.rows, lambda *parts: parts, finish))

    def _unflattened(self, packs: Node, finish: Callable[[Node], Node]) -> Node:
        """Cuts FLAT packs back into elements, by the offsets and shapes in their tables."""
        numbers, whole = [spec for spec in self.rows if spec.dtype != tf.string], self.whole
        widths = [1, *(width for spec in numbers for width in (1, 1, spec.shape.rank))]
        rows = [tf.TensorSpec([], tf.variant)] * whole + [tf.TensorSpec([sum(widths)], tf.int64)]
        rows += [stages.TEXT] * (len(self.specs) - whole)

        def spread(*parts: Node) -> list[Node]:
            """Each row gets a reference to the runs, and no copy."""
            count = stages.size_of(parts[whole], tf.int64)
            shape = make("Pack", count, N=1, T=tf.int64)
            held = (stages.held([run], [spec.dtype]) for run, spec in zip(parts, numbers))
            filled = [make("Fill", shape, one, T=tf.variant, index_type=tf.int64) for one in held]
            return [*filled, *parts[whole:]]

        def cut_out(*parts: Node) -> list[Node]:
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
        return stages.prefetched(elements, 2)  # Not in the thread that trains.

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
    # Only the cardinality that unbatch derives looks at this declared size of a pack.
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

        Those that are one variant, as a ragged tensor is, must be: a worker takes them for
        compressed.
        """
        return self.wants_compression or types_of(self.specs) == [tf.variant]

    def metadata(self, element_spec: Any = None, *, endless: bool = False) -> bytes:
        """What TensorFlow's dispatcher stores with the dataset, for its readers."""
        return job_metadata(self.compress, element_spec, endless)

    def sending(self, dataset: Node) -> Node:
        """The workers' last stage."""
        if not self.compress:
            return dataset
        return stages.mapped(
            dataset,
            [tf.TensorSpec([], tf.variant)],
            lambda *parts: [make("CompressElement", *parts, input_types=types_of(self.specs))],
        )

    @property
    def carriers(self) -> list[tf.DType]:
        return [tf.string] if self.compress else [tensors.carrier(s.dtype) for s in self.specs]

    def arrays_of(self, element: Any) -> list[np.ndarray]:
        """Turns a worker's answer into the arrays that the trainer's graph is given."""
        if not self.compress:
            return list(map(_carried, element.uncompressed.tensors, types_of(self.specs)))
        variant = {"type_name": "tensorflow.data.CompressedElement", "metadata": element.compressed}
        proto = TensorProto(dtype=tf.variant.as_datatype_enum, variant_val=[variant])
        return [tensors.boxed(proto.SerializeToString())]

    def receiving(self, carried: Node, finish: Callable[[Node], Node]) -> Node:
        """The elements, in a graph that is given those arrays."""

        def restore(*parts: Node) -> list[Node]:
            if not self.compress:
                return list(map(tensors.restored, parts, types_of(self.specs)))
            packed = tensors.restored(parts[0], tf.variant)
            element = make("UncompressElement", packed, **signature(self.specs))
            return element.outputs(len(self.specs))

        return finish(stages.mapped(carried, self.specs, restore))


def _carried(serialized: bytes, dtype: tf.DType) -> np.ndarray:
    """A worker's serialized tensor as an array. Its values are always packed, and can be viewed."""
    if not tensors.is_plain(dtype):
        return tensors.boxed(serialized)
    proto = TensorProto.FromString(serialized)
    shape = [dim.size for dim in proto.tensor_shape.dim]
    return np.frombuffer(proto.tensor_content, dtype.as_numpy_dtype).reshape(shape)


class SegmentCodec:
    """Encodes an ordered stream's requests and answers, each a header and its arrays.

    It uses no pickles, so the messages need no key.
    """

    def __init__(self, specs: Sequence[SegmentSpec], compresses: bool = False) -> None:
        """Only the trainer's side `compresses`, since the worker's does that for any codec."""
        self._compressor = Compressor("snappy" if compresses else None, is_local=False)
        self._dtypes = {
            kind: [[tf.as_dtype(t).as_numpy_dtype for t in types] for types in each]
            for kind, each in (
                (Ask, [spec.input_types for spec in specs]),
                (Made, [spec.types for spec in specs]),
            )
        }

    def encode(self, value: tuple[Header, Sequence[np.ndarray]]) -> Encoded:
        header, (layout, buffers) = msgspec.msgpack.encode(value[0]), codec.encode_arrays(value[1])
        sent = [header, *self._compressor.apply(layout, buffers)]
        forms = {number + 1: form for number, form in layout.forms.items()}
        return Encoded(Layout([len(header), *layout.lengths], layout.shapes, forms=forms), sent)

    def decode(self, encoded: Encoded) -> tuple[Header, list[np.ndarray]]:
        layout, (first, *buffers) = encoded
        header = _DECODER.decode(first)
        dtypes = itertools.cycle(self._dtypes[type(header)][header.segment])
        rest = Encoded(Layout(layout.lengths[1:], layout.shapes), buffers)
        return header, codec.decode_arrays(rest, list(itertools.islice(dtypes, len(layout.shapes))))
