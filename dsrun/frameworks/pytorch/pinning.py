"""pin_memory for batches that arrive in dsrun's threads."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from dsrun.frameworks.pytorch import private


def pinner(pin_memory: bool) -> Callable[[Any], Any] | None:
    """Call it in the trainer's thread, which knows the device."""
    if pin_memory and torch.cuda.is_available():
        return _Pinner(torch.cuda.set_device, torch.cuda.current_device())
    other = getattr(torch, "accelerator", None)
    if pin_memory and other and other.is_available():
        return _Pinner(other.set_device_index, other.current_device_index())
    return None


@dataclasses.dataclass(frozen=True)
class _Pinner:
    """Without `set_device`, its thread would take memory on GPU 0, from every rank."""

    set_device: Callable[[int], None]
    device: int

    def _enter(self) -> None:
        if threading.current_thread().name.startswith("dsrun-"):  # The program's keep their device.
            self.set_device(self.device)

    def __call__(self, batch: Any) -> Any:
        self._enter()
        return private.pin_memory(batch)

    def allocate(self, _: int, size: int) -> np.ndarray:
        """To receive into. Only torch's allocator knows when a copy to the device has ended."""
        self._enter()
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
