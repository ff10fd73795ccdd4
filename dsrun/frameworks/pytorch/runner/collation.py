"""torch's `default_collate`, except that large samples are stacked by sending them back to back.

It runs in a *runner*, the process that makes batches in place of one of torch's workers. A `Stack`
is a list of tensors whose bytes are sent one after another, and arrive in the training process as
one stacked tensor. That spares the runner a copy of the batch. Whatever is not plainly such a case
is left to torch.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.utils.data

from dsrun.frameworks.python.inheritance.memory import is_plain
from dsrun.frameworks.pytorch.private import default_collate_fn_map
from dsrun.frameworks.pytorch.tensor_codec import Stack, is_flat

_LARGE_BYTES = 128 * 1024  # Below this, a copy is cheaper than a system call for each sample.
_HAS_RESIZABLE = hasattr(torch.UntypedStorage, "resizable")  # Older releases of torch lack it.

# torch's collation function ("rule") for each type, as this runner has set them up. It stays empty
# if the program has changed any, and `collate` then leaves everything to torch.
_default_rules: dict[Any, Any] = {}


def stack_in_own_memory() -> None:
    """Makes `default_collate` stack tensors in ordinary memory in this runner.

    Where there is worker info, torch would allocate shared memory for each batch.
    """
    rules, is_unchanged = default_collate_fn_map, is_default(torch.utils.data.default_collate)
    if _is_default_rule(rules.get(torch.Tensor)):
        rules[torch.Tensor] = functools.partial(_stack, rules[torch.Tensor])
    _default_rules.update(rules if is_unchanged else {})


def is_default(collate_fn: Any) -> bool:
    """Whether it is torch's default collation, with no rule added or replaced by the program."""
    rules = default_collate_fn_map.values()
    return collate_fn is torch.utils.data.default_collate and all(map(_is_default_rule, rules))


def _is_default_rule(rule: Any) -> bool:
    return getattr(rule, "__module__", "") == torch.utils.data.default_collate.__module__


def _stack(default_rule: Any, batch: Any, **options: Any) -> Any:
    """The collation rule for tensors, which stacks them in ordinary memory.

    It leaves nested and sparse tensors to torch's own rule, which refuses them.
    """
    is_refused = batch[0].is_nested or batch[0].layout != torch.strided
    return default_rule(batch, **options) if is_refused else torch.stack(batch, 0)


def apply(collate_fn: Any, samples: Any, is_batched: bool) -> Any:
    """Collates the samples into something that reaches the trainer as `collate_fn(samples)`."""
    if is_batched and collate_fn is torch.utils.data.default_collate:
        return collate(samples)
    return collate_fn(samples)


def collate(samples: Sequence[Any]) -> Any:
    """Like `default_collate`, but gives a Stack for large tensors, which arrives as their batch."""
    kinds = set(map(type, samples))
    # The shortcuts apply only to samples of one type, and while no collation rule has been changed.
    kind = kinds.pop() if len(kinds) == 1 and default_collate_fn_map == _default_rules else None
    if kind is dict:
        return {key: collate([sample[key] for sample in samples]) for key in samples[0]}
    if kind in (tuple, list) and len(set(map(len, samples))) == 1:
        return [collate(column) for column in zip(*samples)]
    if kind in (np.ndarray, torch.Tensor) and all(map(_is_large_and_own, samples)):
        tensors = list(map(torch.as_tensor, samples))
        is_alike = len({(tensor.shape, tensor.dtype) for tensor in tensors}) == 1
        if is_alike and all(map(is_flat, tensors)):
            return Stack(tensors)
    return torch.utils.data.default_collate(samples)


def _is_large_and_own(sample: Any) -> bool:
    """Whether an array or a tensor is worth sending as it is, and owns its memory.

    Borrowed memory may be a mapped file. That would be read from the disk only as it is sent, and
    the time would be put down to the network. A tensor owns its memory if its storage is resizable.
    """
    if isinstance(sample, np.ndarray):
        is_own = sample.flags.owndata and sample.dtype.kind in "biufc"
    else:
        is_own = _HAS_RESIZABLE and is_plain(sample) and sample.untyped_storage().resizable()
    return is_own and sample.nbytes >= _LARGE_BYTES
