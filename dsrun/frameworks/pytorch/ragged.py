"""A ragged value in torch's terms: a list of rows that are views of one tensor."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch


class Rows(list):
    """A list that is pickled as one tensor.

    Views are not: pickle would store the whole tensor for each row, and a DataLoader worker would
    open a file descriptor for each, and hang when it has no more.
    """

    def __copy__(self) -> Rows:
        return Rows(self)

    def __reduce__(self) -> tuple[Any, ...]:
        if self and all(isinstance(row, list) for row in self):
            return split, (Rows(itertools.chain(*self)), [len(row) for row in self])
        if all(map(_is_a_plain_row, self)) and len({(r.dtype, r.shape[1:]) for r in self}) == 1:
            return split, (torch.cat(self), [len(row) for row in self])
        return Rows, (list(self),)


def split(values: Any, lengths: Sequence[int]) -> Rows:
    """`values`, a tensor or a list, cut into rows of these lengths."""
    if isinstance(values, torch.Tensor):
        return Rows(values.split(list(lengths)) if lengths else ())
    ends = itertools.accumulate(lengths)
    return Rows(Rows(values[end - length : end]) for end, length in zip(ends, lengths))


def _is_a_plain_row(row: Any) -> bool:
    """A collate_fn may have put anything into the list."""
    return type(row) is torch.Tensor and row.layout is torch.strided and row.is_cpu and row.ndim > 0
