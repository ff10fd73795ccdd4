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
        """Without this, a thread of dsrun's would take memory on GPU 0, from every rank."""
        if threading.current_thread().name.startswith("dsrun-"):  # The program's keep their device.
            self.set_device(self.device)

    def __call__(self, batch: Any) -> Any:
        self._select_device()
        return private.pin_memory(batch)

    def allocate(self, _: int, size: int) -> np.ndarray:
        """Returns `size` bytes of pinned memory to receive a batch in.

        It comes from torch's allocator, since only that knows when a copy to the device has ended.
        """
        self._select_device()
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
