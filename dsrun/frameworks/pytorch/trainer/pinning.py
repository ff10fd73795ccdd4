"""Implements `pin_memory=True` for batches that arrive in dsrun's threads in the trainer."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from dsrun.frameworks.pytorch import private


def pinner(pin_memory: bool) -> Callable[[Any], Any] | None:
    """Returns a function that pins a batch's memory, or None if that is not wanted or possible.

    Call it in the training loop's thread, which knows the device.
    """
    if pin_memory and torch.cuda.is_available():
        return _Pinner(torch.cuda.set_device, torch.cuda.current_device())
    other = getattr(torch, "accelerator", None)
    if pin_memory and other and other.is_available():
        return _Pinner(other.set_device_index, other.current_device_index())
    return None


@dataclasses.dataclass(frozen=True)
class _Pinner:
    """Copies batches into pinned memory for one device, in whichever thread calls it."""

    set_device: Callable[[int], None]
    device: int

    def _select_device(self) -> None:
        """Selects the training loop's device, if this is one of dsrun's threads.

        A new thread uses GPU 0, on which every rank would then take memory. The program's own
        threads keep the device that they have.
        """
        if threading.current_thread().name.startswith("dsrun-"):
            self.set_device(self.device)

    def __call__(self, batch: Any) -> Any:
        self._select_device()
        return private.pin_memory(batch)

    def allocate(self, _: int, size: int) -> np.ndarray:
        """Returns `size` bytes of pinned memory to receive a batch in.

        It comes from torch's allocator, since only that knows when a copy to the device has ended.
        The unused first argument is the buffer's number in its message.
        """
        self._select_device()
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
