"""Reads one worker's part of a job."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

import grpc
import numpy as np
import tensorflow as tf

from dsrun.engine import rpc
from dsrun.engine.lane import EvictedError, LaneClient
from dsrun.engine.private import error_class
from dsrun.engine.transfer import Transfer
from dsrun.errors import ServiceUnavailableError
from dsrun.protocol import routes

# A cached job claims to be endless, so this is how a worker with no more to do ends it.
_ENDED = "expected to contain an infinite number of elements"


class Task:
    def __init__(
        self,
        task_id: int,
        worker: Mapping[str, Any],
        transfer: Transfer,
        timeout_s: float,
        trainer_id: str = "",
    ) -> None:
        """`worker` is an entry of the status document."""
        route = routes.find(worker, timeout_s)
        self.label = route.label
        self._id = task_id
        self._trainer_id = trainer_id
        self._transfer = transfer
        self._timeout_s = timeout_s
        self._worker = rpc.Worker(route.server)
        self._lane = LaneClient(route.door, timeout_s)

    def next(self) -> list[np.ndarray] | None:
        """The next element, or None at the end. Raises the pipeline's own errors as they are."""
        deadline = time.monotonic() + self._timeout_s
        while True:
            try:
                element = self._worker.element(self._id, self._trainer_id)
                if element.end_of_sequence:
                    return None
                return self._transfer.receive(element, self._lane)
            except EvictedError:
                if self._trainer_id:
                    continue  # This trainer has fallen behind the cross-trainer cache.
                raise self._lost("it has dropped an element") from None
            except OSError as error:
                raise self._lost(str(error)) from error
            except grpc.RpcError as error:
                if self._trainer_id and _ENDED in (error.details() or ""):
                    return None
                if not self._holds_nothing_back(error) or time.monotonic() > deadline:
                    raise self._translated(error) from None
            time.sleep(0.01)

    def _holds_nothing_back(self, error: grpc.RpcError) -> bool:
        """Whether the worker itself answered "not now". A broken connection may cost an element."""
        text = error.details() or ""
        if error.code() is grpc.StatusCode.CANCELLED:
            return "tf.data service" in text  # The task has ended under a second rank's request.
        return error.code() is grpc.StatusCode.UNAVAILABLE and f"Task {self._id} not found" in text

    def _translated(self, error: grpc.RpcError) -> Exception:
        if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            return self._lost(error.details())
        kind = error_class(error.code().value[0])
        if kind is tf.errors.OutOfRangeError:  # Callers would take it for the end of the data.
            kind = tf.errors.InvalidArgumentError
        return kind(None, None, f"On {self.label}: {error.details()}")

    def _lost(self, cause: str) -> ServiceUnavailableError:
        return ServiceUnavailableError(
            f"This epoch is incomplete: {self.label} does not answer ({cause}). "
            "See `dsrun status` and the service's log."
        )

    def close(self) -> None:
        self._worker.close()
        self._lane.close()
