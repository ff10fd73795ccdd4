"""What the coordinator asks of TensorFlow's dispatchers. These calls block, so threads run them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from dsrun.errors import DsrunError

if TYPE_CHECKING:
    from dsrun.net.tensorflow_rpc import Dispatcher

# The coordinator waits for these threads when it ends, and the dispatcher may be frozen.
_MOST_S = 3.0


def _connect(dispatcher: Mapping[str, Any]) -> Dispatcher:
    from dsrun.net.tensorflow_rpc import Dispatcher  # Most ranks never need gRPC's 20 MB.

    return Dispatcher.of(dispatcher, _MOST_S)


def release_soon(dispatcher: Mapping[str, Any] | None, clients: list[int]) -> None:
    if dispatcher and clients:
        asyncio.get_running_loop().run_in_executor(None, _release, dispatcher, clients)


def _release(dispatcher: Mapping[str, Any], clients: Iterable[int]) -> None:
    # A dispatcher that is gone holds nothing.
    with contextlib.suppress(DsrunError), _connect(dispatcher) as calls:
        for client in clients:
            calls.release(client)


def retire(dispatcher: Mapping[str, Any], worker_address: str) -> None:
    """A dispatcher never forgets a worker, and TensorFlow's own readers would wait for it."""
    with contextlib.suppress(DsrunError), _connect(dispatcher) as calls:
        calls.complete_tasks_of(worker_address)
