"""Sketches: small summaries of batches, by which two batches are compared field by field.

dsrun uses them to check that a worker's host loads the same samples as the trainer would. A sketch
is a tree of a value's fields, with a hash or a short text at each leaf. Floats may differ in their
last bits, as they do between processors and math libraries, so they get sums that are compared with
a tolerance.

A field's key is spelled as in Python, such as `['image']` or `.shape`, so that the keys of a *path*
can be joined into the field's name for a message. The key "" is for the value's own content.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from dsrun.net import blobs

Path = tuple[str, ...]
Sketch = Any  # A dict of sketches, `_Floats`, or a text.

_BLOCK = 1024  # How many floats share one set of sums.
_BLOCKS_AT_ONCE = 256  # This bounds the memory for the copies in double precision.
_TOLERANCE = {2: 1e-2, 4: 2e-5, 8: 1e-12}  # Of a block's norm, by the bytes in a float.
_DEEPEST = 30  # Fields that are nested deeper are ignored, which also ends cycles.
# Values of these types are compared by their names.
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


@dataclasses.dataclass
class _Floats:
    """The sketch of many floats: for each block of them, their norm and two weighted sums."""

    exact: str  # A hash of the positions and the kinds of its NaNs and infinities.
    sums: np.ndarray
    norms: np.ndarray
    tolerance: float

    def __eq__(self, other: Any) -> bool:
        is_alike = type(other) is _Floats and self.exact == other.exact
        if not is_alike or len(self.sums) != len(other.sums):
            return False
        allowed = max(self.tolerance, other.tolerance) * self.norms[:, None]
        return bool(np.all(np.abs(self.sums - other.sums) <= allowed))


def of(value: Any, depth: int = 0) -> Sketch:
    """Makes the sketch of any value."""
    kind, torch = type(value), sys.modules.get("torch")
    inner = functools.partial(of, depth=depth + 1)
    if depth > _DEEPEST:
        return ""
    if kind in (bytes, bytearray):
        return blobs.name_of([value])
    if value is None or kind in (bool, int, str):
        # Python refuses to write a very large int in decimal.
        return hex(value) if kind is int else repr(value)
    if kind in (float, complex) or isinstance(value, np.generic):
        return {" (type)": kind.__name__, "": _of_values(np.asarray(value))}
    if isinstance(value, _NAMED):
        return getattr(value, "__qualname__", value.__name__)
    found: dict[str, Sketch] = {" (type)": kind.__qualname__}
    if torch and isinstance(value, torch.Tensor) and not value.is_nested:
        return found | _of_tensor(value, torch) | _of_attributes(vars(value), inner)
    if isinstance(value, np.ndarray):
        values = inner(value.tolist()) if value.dtype.hasobject else _of_values(value)
        return found | {".dtype": str(value.dtype), "": {".shape": str(value.shape), "": values}}
    # A flat list of plain values, such as token ids, is sketched as one field.
    if kind in (list, tuple) and value and set(map(type, value)) <= {int, str, float}:
        is_floats = all(type(item) is float for item in value)
        return found | {
            "": _of_values(np.array(value)) if is_floats else inner(repr(value).encode())
        }
    if kind in (set, frozenset):
        return found | {"": str(sorted(str(inner(item)) for item in value))}
    if isinstance(value, dict):
        found |= {f"[{key!r}]": inner(item) for key, item in dict.items(value)}
    elif isinstance(value, (list, tuple)):
        found |= {f"[{number}]": inner(item) for number, item in enumerate(value)}
    else:
        return found | _of_object(value, inner)
    return found | _of_attributes(getattr(value, "__dict__", {}), inner)


def _of_attributes(attributes: dict[str, Any], inner: Any) -> dict[str, Sketch]:
    return {f".{name}": inner(value) for name, value in attributes.items()}


def _of_object(value: Any, inner: Any) -> dict[str, Sketch]:
    """Sketches an object of an unknown class, by what a pickle would hold of it."""
    try:
        parts = value.__reduce_ex__(4)
    except Exception:
        return {}
    if isinstance(parts, str):
        return {"": parts}
    # After the callable, a reduction has its arguments, and optionally a state, list items and dict
    # items.
    arguments, state, *items = (*parts[1:], None, None, None)[:4]
    found = {" (content)": inner([arguments, *(list(some or ()) for some in items)])}
    return found | (_of_attributes(state, inner) if type(state) is dict else {"": inner(state)})


def _of_tensor(tensor: Any, torch: Any) -> dict[str, Sketch]:
    """Sketches a torch tensor's attributes, shape and values. It may be sparse or quantized."""
    found = {
        f".{name}": str(getattr(tensor, name)) for name in ("dtype", "device", "requires_grad")
    }
    dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    plain = dense.as_subclass(torch.Tensor)
    # NumPy lacks most floats of 16 bits or fewer, such as bfloat16, so those are widened.
    is_short = plain.is_floating_point() and plain.element_size() <= 2
    values = _of_values((plain.float() if is_short else plain).numpy(force=True), is_short)
    return found | {"": {".shape": str(tuple(tensor.shape)), "": values}}


def _of_values(array: np.ndarray, is_short: bool = False) -> Sketch:
    """Sketches an array's values: floats by their sums, and all others by a hash.

    `is_short` says that they were 16-bit floats, which get a wider tolerance.
    """
    flat = np.ascontiguousarray(array).reshape(-1)
    if flat.dtype.kind not in "fc":
        return blobs.name_of([flat.view(np.uint8)])
    flat = flat.view(flat.real.dtype)  # A complex number becomes two floats.
    tolerance = _TOLERANCE[2 if is_short else min(flat.itemsize, 8)]
    # `holes` collects the numbers that are not finite. `is_whole` says that all values are whole
    # numbers, and `is_single` that they are doubles which a float32 holds exactly.
    sums, norms, holes, is_whole, is_single = [], [], [], True, flat.itemsize > 4
    with np.errstate(all="ignore"):
        for start in range(0, max(len(flat), 1), _BLOCK * _BLOCKS_AT_ONCE):
            part = flat[start : start + _BLOCK * _BLOCKS_AT_ONCE].astype(np.float64)
            if (places := np.flatnonzero(~np.isfinite(part))).size:
                holes += [places + start, np.nan_to_num(part[places])]
                part[places] = 0
            is_whole = is_whole and bool(np.all(part == np.rint(part)))
            is_single = is_single and bool(np.all(part == part.astype(np.float32)))
            blocks = np.pad(part, (0, -len(part) % _BLOCK)).reshape(-1, _BLOCK)
            # A matrix product would start threads, which would compete with the trainer's.
            sums.append(np.einsum("ij,kj->ik", blocks, _signs()))
            norms.append(np.sqrt(np.einsum("ij,ij->i", blocks, blocks)))
    # Whole numbers are labels or counts, and must be equal. Doubles that fit a float32 were likely
    # computed as such, as by `tensor.item()`, and get that tolerance.
    tolerance = 0.0 if is_whole else _TOLERANCE[4] if is_single else tolerance
    return _Floats(blobs.name_of(holes), np.concatenate(sums), np.concatenate(norms), tolerance)


@functools.cache
def _signs() -> np.ndarray:
    """The fixed random weights of the sums. Their sizes vary, so that swapped values show."""
    dice = np.random.default_rng(0)
    return dice.choice([-1.0, 1.0], (2, _BLOCK)) * dice.uniform(0.5, 1.0, (2, _BLOCK))


def differences(one: Sketch, other: Sketch, path: Path = ()) -> Iterator[Path]:
    """Yields the paths of the fields that differ.

    A field whose two versions don't have the same subfields is yielded as a whole.
    """
    if type(one) is dict and type(other) is dict and one.keys() == other.keys():
        for name in one:
            yield from differences(one[name], other[name], (*path, name))
    elif type(one) is dict or one != other:
        yield path


def is_among(path: Path, others: Collection[Path]) -> bool:
    """Whether a field is one of the others, lies inside one, or holds one."""
    return any(path[: len(other)] == other[: len(path)] for other in others)
