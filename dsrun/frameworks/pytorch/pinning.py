"""pin_memory for batches that arrive in dsrun's threads."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from dsrun.frameworks.pytorch import private


def pinner(pin_memory: bool) -> Callable[[Any], Any] | None:
    """Call it in the trainer's thread, which knows the device."""
    if pin_memory and torch.cuda.is_available():
        return functools.partial(_pin, torch.cuda.set_device, torch.cuda.current_device())
    other = getattr(torch, "accelerator", None)
    if pin_memory and other and other.is_available():
        return functools.partial(_pin, other.set_device_index, other.current_device_index())
    return None


def _pin(set_device: Callable[[int], None], device: int, batch: Any) -> Any:
    set_device(device)  # Or this thread would take memory on GPU 0, from every rank.
    return private.pin_memory(batch)
