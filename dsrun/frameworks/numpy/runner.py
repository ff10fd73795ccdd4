"""The default collation of dsrun.DataLoader, which runs in the runners.

A *runner* is a process that makes batches for the user's training process. A *leaf* of a sample is
a value in it that is not taken apart further, such as an array, a number or a string.
"""

from __future__ import annotations

import copy
import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dsrun.errors import PipelineError

_ARRAY_PROTOCOLS = "__array__", "__array_interface__"


def stack(samples: Sequence[Any], path: str = "sample") -> Any:
    """Makes a batch in which each leaf of the samples has become one array.

    Dicts, tuples and dataclasses keep their form. A list of numbers is a row of an array. `path`
    names this part of a sample in errors.
    """
    first = samples[0]
    if len({_form(sample) for sample in samples}) > 1:
        forms = " and ".join(sorted({_form(sample) for sample in samples})[:2])
        raise PipelineError(
            f"The samples of a batch can't be stacked, because {path} differs between them: "
            f"{forms}. Make them alike in the dataset, or pass a collate_fn that pads them."
        )
    if _is_numeric(first):
        return _stack_numbers(samples, path)
    if isinstance(first, Mapping):
        return {key: stack([one[key] for one in samples], f"{path}[{key!r}]") for key in first}
    if isinstance(first, (tuple, list)):
        columns = [stack(column, f"{path}[{n}]") for n, column in enumerate(zip(*samples))]
        return type(first)(*columns) if hasattr(first, "_fields") else type(first)(columns)
    if dataclasses.is_dataclass(first):
        batch = copy.copy(first)
        for name in (field.name for field in dataclasses.fields(first)):
            column = stack([getattr(one, name) for one in samples], f"{path}.{name}")
            object.__setattr__(batch, name, column)
        return batch
    # Strings and other objects go into an array of objects, since NumPy's own string types drop
    # trailing null bytes.
    return np.fromiter(samples, object, len(samples))


def _stack_numbers(samples: Sequence[Any], path: str) -> np.ndarray:
    try:
        return np.stack([np.asarray(sample) for sample in samples])
    except ValueError as error:
        raise PipelineError(
            f"The samples of a batch can't be stacked at {path}: {error}. Give them one shape in "
            "the dataset, or pass a collate_fn that pads them."
        ) from None


def _is_numeric(value: Any) -> bool:
    """Whether it is a number, an array, or nested lists of numbers."""
    if type(value) is list:
        return all(isinstance(item, numbers.Number) for item in value) or all(
            type(item) is list and _is_numeric(item) for item in value
        )
    is_array = any(hasattr(type(value), name) for name in _ARRAY_PROTOCOLS)
    return not isinstance(value, (str, bytes)) and (is_array or isinstance(value, numbers.Number))


def _form(value: Any) -> str:
    """Describes a value's outer structure, which must be the same in all samples of a batch."""
    if _is_numeric(value):
        return "numbers"
    if isinstance(value, Mapping):
        return f"the keys {sorted(map(str, value))}"
    return f"{len(value)} items" if isinstance(value, (tuple, list)) else "an object"
