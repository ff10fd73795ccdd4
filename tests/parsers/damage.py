"""Damages valid documents, as a string of bytes directs. So a fuzzer can steer it too."""

import base64
import copy
import json
import math
import zlib

import msgspec

ODD = [
    *(None, True, False, 0, 1, -1, 2, 3, 255, 65536, 2**31, 2**63, 10**30, 10**400),
    *(0.5, -0.0, 1e308, math.inf, math.nan),
    *("", " ", "0", "zz", "\0", "\udcff", "\u0663", "a:1", "[::1]:99999", "127.0.0.1", "x" * 300),
    *([], {}, [[]], [0], [None], [[0, 0, 0]], [[-1, 2**70, ""]], {"": {}}, {"0": 0}),
    *(base64.b64encode(zlib.compress(bytes(size))).decode() for size in (0, 7, 24, 48)),
]


class Choices:
    def __init__(self, data):
        self._data = iter(data)

    def below(self, count):
        return next(self._data, 0) % count

    def of(self, options):
        return options[self.below(len(options))]

    def text(self):
        return bytes(self.below(256) for _ in range(self.below(12)))


def _places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from _places(value[key])


def damaged(document, choices):
    root = [copy.deepcopy(document)]
    for _ in range(choices.below(4)):
        holder, key = choices.of(list(_places(root)))
        how = choices.below(8)
        if how == 0 and holder is not root:
            del holder[key]
        elif how == 1:
            holder[key] = [holder[key], copy.deepcopy(holder[key])]
        elif how == 2:
            holder[key] = choices.text().decode("latin-1")
        elif how == 3 and type(holder[key]) is int:
            holder[key] += choices.below(9) - 4
        else:
            holder[key] = copy.deepcopy(choices.of(ODD))
    return root[0]


def damaged_bytes(document, choices):
    encoding = choices.of(["utf-8"] * 5 + ["utf-8-sig", "utf-16", "utf-32-be"])
    data = json.dumps(damaged(document, choices)).encode(encoding)
    if choices.below(4) == 1:
        cut = choices.below(256) * len(data) // 256
        data = data[:cut] + choices.text() + data[cut + choices.of([0, 1, len(data)]) :]
    return data


def example(kind):
    """A valid document of a type that msgspec.inspect describes."""
    types = msgspec.inspect
    if isinstance(kind, types.Metadata):
        return example(kind.type)
    if isinstance(kind, (types.StructType, types.DataclassType)):
        fields = {field.encode_name: example(field.type) for field in kind.fields}
        if getattr(kind, "array_like", False):
            return list(fields.values())
        return {**fields, **({kind.tag_field: kind.tag} if getattr(kind, "tag", None) else {})}
    if isinstance(kind, types.UnionType):
        return example(kind.types[0])
    if isinstance(kind, types.TupleType):
        return list(map(example, kind.item_types))
    if isinstance(kind, types.DictType):
        return {str(example(kind.key_type)): example(kind.value_type)}
    if isinstance(kind, types.CollectionType):
        return [example(kind.item_type)]
    plain = {types.IntType: 1, types.FloatType: 1.5, types.BoolType: True, types.BytesType: "YQ=="}
    return plain.get(type(kind), "a")
