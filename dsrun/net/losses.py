"""How a loss of data is put into words, alike in trainers, the service's log and `dsrun status`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def describe(loss: Mapping[str, Any]) -> str:
    """`loss` is an entry of the status document's "losses"."""
    count = loss["elements"]
    what = "the elements" if count is None else f"{count} element{'s' * (count != 1)}"
    if loss["worker"] is None:
        return f"Epoch {loss['epoch']} lost {what} that workers held when the service went away."
    worker = f"worker {loss['worker']} on {loss['host']} ({loss['address']})"
    return f"Epoch {loss['epoch']} lost {what} that {worker} held when it went away."
