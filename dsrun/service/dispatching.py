"""What the coordinator asks of TensorFlow's dispatchers. These calls block, so threads run them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

from dsrun.engine.rpc import Dispatcher
from dsrun.errors import DsrunError


def release(dispatcher: Mapping[str, Any], clients: Iterable[int], timeout_s: float) -> None:
    # A dispatcher that is gone holds nothing.
    with contextlib.suppress(DsrunError), Dispatcher.of(dispatcher, timeout_s) as calls:
        for client in clients:
            calls.release(client)


def retire(dispatcher: Mapping[str, Any], worker_address: str, timeout_s: float) -> None:
    """A dispatcher never forgets a worker, and TensorFlow's own readers would wait for it."""
    with contextlib.suppress(DsrunError), Dispatcher.of(dispatcher, timeout_s) as calls:
        calls.complete_tasks_of(worker_address)
