"""Calls to TensorFlow's dispatcher and workers. This module does not import TensorFlow.

These are the servers of TensorFlow's own tf.data service. The dispatcher keeps the registered
datasets and the *jobs* that read them, and gives each worker a *task* in each job.

The wheel ships no Python stubs for these calls, so the fields that dsrun needs are declared here.
Graphs and tensors are declared as bytes, which is the same on the wire and saves parsing them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from dsrun.errors import ServiceUnavailableError
from dsrun.net import routes
from dsrun.net.calls import Service
from dsrun.net.messages.status import DispatcherInfo
from dsrun.net.routes import Tunnel

# For each message: field name -> (number, type). A type that ends in * is repeated.
_MESSAGES = {
    "Empty": {},
    "DatasetDef": {"graph": (1, "bytes")},
    "DatasetId": {"dataset_id": (1, "string")},
    "Registration": {
        "dataset": (1, "DatasetDef"),
        "metadata": (3, "bytes"),
        "dataset_id": (4, "string"),
    },
    "JobRequest": {
        "dataset_id": (1, "string"),
        "job_name": (3, "string"),
        "target_workers": (6, "int32"),
    },
    "Iteration": {"job_id": (1, "int64"), "repetition": (2, "int64")},
    "Metadata": {"metadata": (1, "bytes")},
    "Id": {"id": (1, "int64")},
    "Task": {"worker_address": (1, "string"), "id": (2, "int64")},
    "Tasks": {"tasks": (1, "Task*"), "finished": (2, "bool")},
    "WorkerTask": {"id": (4, "int64")},
    "WorkerTasks": {"tasks": (1, "WorkerTask*")},
    "Progress": {"id": (1, "int64"), "completed": (2, "bool")},
    "WorkerReport": {"address": (1, "string"), "updates": (2, "Progress*")},
    "Components": {"tensors": (1, "bytes*")},
    "ElementRequest": {"task_id": (1, "int64")},
    "Element": {
        "end_of_sequence": (2, "bool"),
        "compressed": (3, "bytes"),
        "uncompressed": (5, "Components"),
    },
}

_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.enable_http_proxy", 0),  # The user's proxy is for the user's own traffic.
    ("grpc.use_local_subchannel_pool", 1),  # Or a past failure's back-off delays a new channel.
    ("grpc.initial_reconnect_backoff_ms", 200),  # A restarted server is back within a second.
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.client_idle_timeout_ms", 2**31 - 1),  # A pause must not look like a lost connection.
]
# These codes mean that the server gave no answer, as opposed to a refusal.
_SILENCE = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
)


def _declare() -> dict[str, Any]:
    """Builds a protobuf class for each entry of _MESSAGES."""
    field_types = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="dsrun.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, kind) in fields.items():
            field = message.field.add(name=field_name, number=number)
            repeated, kind = kind.endswith("*"), kind.rstrip("*")
            field.label = field_types.LABEL_REPEATED if repeated else field_types.LABEL_OPTIONAL
            if kind in _MESSAGES:
                field.type, field.type_name = field_types.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field_types, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
        for name in _MESSAGES
    }


_CLASSES = _declare()


class NoAnswerError(ServiceUnavailableError):
    """The server is not there, as opposed to one that refuses a request."""


class ClosedError(NoAnswerError):
    """Another thread has closed this client."""


class _Stub:
    """A gRPC channel to one of TensorFlow's services, which any thread may close."""

    _service = ""

    def __init__(self, address: str) -> None:
        self.address = address
        self._channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self._is_closed = False

    @contextlib.contextmanager
    def _while_open(self) -> Iterator[None]:
        """Turns the error of a call on a closed channel into ClosedError.

        gRPC raises a bare ValueError for that. Any other ValueError is left as it is.
        """
        try:
            yield
        except ValueError:
            if self._is_closed:
                raise ClosedError(f"The connection to {self.address} was closed.") from None
            raise

    def _method(self, name: str, response: str) -> Any:
        return self._channel.unary_unary(
            f"/tensorflow.data.{self._service}/{name}",
            request_serializer=lambda request: request.SerializeToString(),
            response_deserializer=_CLASSES[response].FromString,
        )

    def close(self) -> None:
        """Close the channel, which also ends the calls that other threads wait in."""
        self._is_closed = True
        self._channel.close()


class DispatcherClient(_Stub, contextlib.AbstractContextManager["DispatcherClient"]):
    """A client of TensorFlow's dispatcher."""

    _service = "DispatcherService"

    def __init__(self, address: str, timeout_s: float) -> None:
        super().__init__(address)
        self._timeout_s = timeout_s
        self._tunnel: Tunnel | None = None

    @classmethod
    def of(cls, info: DispatcherInfo, service: Service, timeout_s: float) -> DispatcherClient:
        """A client of a dsrun service's dispatcher, through a tunnel that proves the key."""
        # This raises a helpful error if the dispatcher can't be reached.
        routes.find(info, timeout_s)
        tunnel = Tunnel(info, service)
        client = cls(tunnel.address, timeout_s)
        client.address, client._tunnel = info.address, tunnel
        return client

    def close(self) -> None:
        super().close()
        if self._tunnel:
            self._tunnel.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, name: str, request: str, response: str, **fields: Any) -> Any:
        """Calls the method `name`. `request` and `response` name its message types."""
        try:
            with self._while_open():
                method = self._method(name, response)
                return method(_CLASSES[request](**fields), timeout=self._timeout_s)
        except grpc.RpcError as error:
            kind = NoAnswerError if error.code() in _SILENCE else ServiceUnavailableError
            raise kind(
                f"The dispatcher at {self.address} failed in {name}: {error.details()}. "
                "Check the service with `dsrun status`."
            ) from error

    def metadata(self, dataset_id: str) -> bytes:
        """The serialised metadata that a dataset was registered with."""
        found = self._call("GetDataServiceMetadata", "DatasetId", "Metadata", dataset_id=dataset_id)
        return found.metadata

    def register(self, dataset_id: str, graph: bytes, metadata: bytes = b"") -> None:
        """Store a graph under an id. Where the id is taken, the first graph stays."""
        fields = {"dataset": {"graph": graph}, "metadata": metadata, "dataset_id": dataset_id}
        self._call("GetOrRegisterDataset", "Registration", "Empty", **fields)

    def start(self, dataset_id: str, job_name: str, repetition: int = 0) -> int:
        """Creates or joins the job of this name, and returns an id for `tasks` and `release`.

        The job is not sharded, so every worker runs the whole dataset. `repetition` numbers the
        iterations over the job.
        """
        fields = {"dataset_id": dataset_id, "job_name": job_name}
        # 1 is AUTO, which TensorFlow's own reader asks for. That reader can join a job only if
        # their settings are equal.
        job = self._call("GetOrCreateJob", "JobRequest", "Id", target_workers=1, **fields)
        iteration = {"job_id": job.id, "repetition": repetition}
        return self._call("GetOrCreateIteration", "Iteration", "Id", **iteration).id

    def tasks(self, client_id: int) -> tuple[dict[str, int], bool]:
        """The task of each worker, by the address that it advertises, and whether all are done."""
        answer = self._call("ClientHeartbeat", "Id", "Tasks", id=client_id)
        return {task.worker_address: task.id for task in answer.tasks}, answer.finished

    def complete_tasks_of(self, address: str) -> bool:
        """Reports in a worker's name that all of its tasks are done, and says whether it had any.

        This is for a worker that has left the service, and can't report that itself.
        """
        tasks = self._call("WorkerHeartbeat", "WorkerReport", "WorkerTasks", address=address).tasks
        if updates := [{"id": task.id, "completed": True} for task in tasks]:
            self._call("WorkerUpdate", "WorkerReport", "Empty", address=address, updates=updates)
        return bool(updates)

    def release(self, client_id: int) -> None:
        """Leaves the job that `start` has joined."""
        self._call("ReleaseIterationClient", "Id", "Empty", id=client_id)


class StockWorkerClient(_Stub):
    """A client of TensorFlow's own ("stock") worker."""

    _service = "WorkerService"

    def __init__(self, address: str) -> None:
        super().__init__(address)
        self._get_element = self._method("GetElement", "Element")

    def element(self, task_id: int) -> Any:
        """A task's next element. It waits as long as the pipeline takes; raises grpc.RpcError."""
        with self._while_open():
            return self._get_element(_CLASSES["ElementRequest"](task_id=task_id))

    def is_connected(self) -> bool:
        """Whether the connection is up at this moment.

        The next call would not tell, since gRPC reconnects in silence. This uses a private method,
        because the public way takes a thread for each channel.
        """
        with self._while_open():
            state = self._channel._channel.check_connectivity_state(False)
        return state == grpc.ChannelConnectivity.READY.value[0]

    def answers(self, timeout_s: float) -> bool:
        """Whether the worker replies to a trivial call in time."""
        try:
            with self._while_open():
                self._method("GetWorkerTasks", "Empty")(_CLASSES["Empty"](), timeout=timeout_s)
        except (grpc.RpcError, ClosedError):
            return False
        return True
