"""A segment's requests and answers on a channel. No pickles, so they need no key."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Union

import msgspec
import numpy as np
import tensorflow as tf

from dsrun.net import codec
from dsrun.net.codec import Encoded
from dsrun.net.compression import Compressor
from dsrun.net.messages.data import Layout
from dsrun.net.messages.segments import Ask, Made, SegmentSpec

Header = Union[Ask, Made]
_DECODER = msgspec.msgpack.Decoder(Header)


class SegmentCodec:
    """Each value is a header and its arrays."""

    def __init__(self, specs: Sequence[SegmentSpec], compresses: bool = False) -> None:
        """Only a trainer's `compresses`, since a runner does that for any codec."""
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
