"""The runner of an unordered stream, which runs its graphs and sends the elements to trainers.

A *runner* is a process on a CPU host. It serves one *job*, which is one pipeline over all its
epochs. Its parent, the *worker*, hands it a *channel* to each trainer (*rank*) that reads the job.
A *task* is this worker's share of one epoch, which its *gates* pick from the data (see gates.py). A
trainer grants *credit*, and gets at most that many elements, each as soon as it is ready.

On most streams each element has a *label*, which says what examples it holds. A *receipt* that goes
with the elements names the examples that the pipeline has dropped (see labeller.py).
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable

import tensorflow as tf

from dsrun.errors import PipelineError
from dsrun.frameworks.tensorflow.graph.nodes import GraphDef, const, set_values
from dsrun.frameworks.tensorflow.runner.common import graph_resources, profiler
from dsrun.frameworks.tensorflow.runner.common.graph_resources import ConstantStore
from dsrun.frameworks.tensorflow.runner.common.python_calls import PythonCalls
from dsrun.frameworks.tensorflow.runner.unordered import callbacks
from dsrun.frameworks.tensorflow.runner.unordered.gates import GateError, TaskGates
from dsrun.frameworks.tensorflow.runner.unordered.pipeline import Pipeline
from dsrun.net import codec
from dsrun.net.arrays import Batch
from dsrun.net.channel import ENDINGS, Channel
from dsrun.net.compression import Compressor
from dsrun.net.local import LocalChannel
from dsrun.net.messages import Message
from dsrun.net.messages.data import Credit, Elements, EndOfPart, Failure, Ready, StartTask
from dsrun.net.messages.trainers import Receipt
from dsrun.net.messages.workers import BeginTask
from dsrun.process import threads
from dsrun.worker import memory
from dsrun.worker.cache import CrossTrainerCache
from dsrun.worker.runner import WorkerLink

_TRIM_AFTER_S, _TRIM_EVERY_S = 2.0, 10.0
_LONGEST_ERROR = 100_000


class _ClosedError(Exception):
    """The coordinator has taken the task away. To a trainer that must not look like its end."""


class _Task:
    """One task's pipeline, which all ranks that share the stream take elements from."""

    def __init__(
        self, start: StartTask, graph: bytes, gates: TaskGates, cache_bytes: int, is_watched: bool
    ) -> None:
        """Set up the pipeline, with the task's name and starting places written into its graph.

        `cache_bytes` is the size of the cache from which trainers with a trainer_id all read the
        same elements. A task `is_watched` after a crash, and then announces each example before it
        works on it.
        """
        memory.keep_what_is_freed()
        values = {callbacks.TASK_NODE: const(start.task, tf.string)}
        values |= {callbacks.start_node(gate): const(n) for gate, n in gates.starts.items()}
        values |= {callbacks.first_pass_node(i): const(n) for i, n in enumerate(gates.first_passes)}
        named = GraphDef.FromString(graph)
        set_values(named, values)
        profiler.graphs.append(named)
        if is_watched:
            callbacks.add_probes(named, start.task)
        self.gates = gates
        self._closing: threading.Thread | None = None
        self._pipeline: Pipeline | None = Pipeline(
            named, start.types, start.packing, gates.labeller
        )
        self._cache = (
            CrossTrainerCache(lambda: self._make(1), cache_bytes) if start.trainer_id else None
        )
        self._turn = threading.RLock()  # Ranks take elements one after the other.
        self._error: Exception | None = None

    def next(self, most: int, trainer_id: str) -> tuple[Batch | None, Receipt | None]:
        """Up to `most` elements, or None at the end, and the receipt to send with them, if any."""
        if cache := self._cache:
            return cache.next(trainer_id), None
        with self._turn:
            # Only the rank that reaches the pipeline's end gets the last receipt.
            has_run, labeller = self._pipeline is not None, self.gates.labeller
            batch = self._make(most)
            if labeller and has_run:
                return batch, labeller.take_receipt(is_last=batch is None)
            return batch, None

    def _make(self, most: int) -> Batch | None:
        """Take elements from the pipeline, and let go of that once it ends or fails."""
        with self._turn:
            pipeline = self._pipeline
            try:
                batch = pipeline.next(most) if pipeline and not self._error else None
                if batch is None and not self._error:
                    self.gates.check()
            except Exception as error:
                batch, self._error = None, self._error or error.with_traceback(None)
            if batch is None:
                self._release()
                if self._error:  # Every rank gets it, or the others would go on without elements.
                    raise self._error
            return batch

    def close(self, then: Callable[[], None]) -> threading.Thread:
        """End the task. The returned thread calls `then` once the pipeline's threads have ended."""
        self._error, self._cache, self.gates.is_closed = _ClosedError(), None, True
        self._release()
        closing = self._closing

        def finish() -> None:
            if closing:
                closing.join()
            then()

        return threads.start("close", finish)

    def _release(self) -> None:
        """Close the pipeline in another thread, since that can take long."""
        pipeline, self._pipeline = self._pipeline, None
        if pipeline:
            self._closing = threads.start("close", pipeline.close)


class _JobRunner:
    """Serves each trainer's channel in a thread, and closes the tasks that have ended."""

    def __init__(self, worker: WorkerLink) -> None:
        self._worker = worker
        self._callbacks = callbacks.Callbacks(worker)
        self._python = PythonCalls(worker.setup.config.key)
        self._constants = ConstantStore(worker.setup.config.service_id)
        self._lock = threading.Lock()
        self._tasks: dict[str, _Task] = {}
        self._closed_one = threading.Event()
        threads.start("trim", self._trim_memory)

    def run(self) -> None:
        """Take channels and orders to close tasks from the worker, until the job ends."""
        for order in self._worker.orders():
            if isinstance(order, Channel):
                threads.start("channel", functools.partial(self._serve, order))
            else:
                for name in order.tasks:
                    self._close(name)
            del order
        # The job has ended. Its generators and files are closed, as they would be locally.
        for closing in filter(None, map(self._close, list(self._tasks))):
            closing.join()
        self._python.drop_all()

    def _close(self, name: str) -> threading.Thread | None:
        """Close the task with this name, if there is one. Returns the thread that finishes that."""
        with self._lock:
            task = self._tasks.pop(name, None)
        closing = task.close(lambda: self._callbacks.forget(name)) if task else None
        self._closed_one.set()
        return closing

    def _trim_memory(self) -> None:
        """Give freed memory back to the system after tasks have been closed.

        That happens once no further task has been closed for _TRIM_AFTER_S. While short epochs keep
        following each other, it happens about every _TRIM_EVERY_S.
        """
        trimmed_at = time.monotonic()
        while self._closed_one.wait():
            self._closed_one.clear()
            is_due = time.monotonic() - trimmed_at > _TRIM_EVERY_S
            if is_due or not self._closed_one.wait(_TRIM_AFTER_S):
                memory.give_back()
                trimmed_at = time.monotonic()

    def _serve(self, channel: Channel) -> None:
        """Start or join the task that a trainer asks for, and send it elements or a failure."""
        try:
            start = channel.receive(StartTask)
            # The proof is the graph's digest, against which the bytes that follow the message are
            # checked.
            graph = channel.read_code(start.proof)
            self._constants.complete(start.constants, channel)
            graph_resources.load_op_libraries(start.modules, self._worker.setup.config.key)
            task = self._task_for(start, graph)
            channel.send(Ready())
            self._send(task, start, channel)
        except (_ClosedError, *ENDINGS):
            pass
        except tf.errors.OpError as error:
            _send_last(channel, Failure(error.message[:_LONGEST_ERROR], code=error.error_code))
        except (GateError, PipelineError) as error:
            _send_last(channel, Failure(str(error)))
        except Exception as error:  # Or the trainer would take it for a worker that has gone.
            _send_last(channel, Failure(repr(error)[:_LONGEST_ERROR], code=tf.errors.INTERNAL))
        finally:
            channel.close()

    def _task_for(self, start: StartTask, graph: bytes) -> _Task:
        """The task with this name, which the first rank to ask for it starts."""
        with self._lock:
            if start.task not in self._tasks:
                if (begun := self._worker.call(BeginTask(task=start.task))) is None:
                    raise _ClosedError
                gates = self._callbacks.begin(start.task, start.tracing, begun)
                cache_bytes = self._worker.setup.options.cache_bytes
                self._tasks[start.task] = _Task(start, graph, gates, cache_bytes, begun.is_watched)
            return self._tasks[start.task]

    def _send(self, task: _Task, start: StartTask, channel: Channel) -> None:
        """Send a task's elements for as long as the trainer grants credit, and then its end."""
        compressor = Compressor(start.compression, is_local=channel.is_local)
        credit, sent_marks = 0, None
        while True:
            while not credit or channel.readable():
                grant = channel.receive(Credit)
                credit += grant.elements
                compressor.link_s_per_byte = grant.link_s_per_byte
            asked_at = time.monotonic()
            batch, receipt = task.next(credit, start.trainer_id)
            made_at = time.monotonic()
            if batch is None:
                return _send_last(channel, EndOfPart(receipt))
            encoded, marks = codec.encode_arrays(batch.arrays), task.gates.marks.copy()
            # The marks say how far each gate has got, and are sent when they change. A stream with
            # labels (whose ids have a width) needs none, since its labels tell the trainer more.
            is_told = start.tracing.width or marks == sent_marks
            message = Elements(encoded.layout, batch.count, None if is_told else marks, receipt)
            channel.send(message, compressor.apply(*encoded))
            credit, sent_marks = credit - batch.count, marks
            sending_s = time.monotonic() - made_at
            self._worker.count(batch.count, encoded.size_bytes, made_at - asked_at, sending_s)
            del batch, encoded  # Or a paused trainer would keep one more in memory.


def _send_last(channel: Channel, last: Message) -> None:
    """Send a channel's last message, and wait for the trainer to hang up.

    Closing with credit unread would reset the connection, under what is still in flight.
    """
    with contextlib.suppress(*ENDINGS):
        channel.send(last)
        while True:
            channel.receive(Credit)


def main(control: LocalChannel, to_coordinator: LocalChannel) -> None:
    """Run one job. `control` leads to the worker that has started this process."""
    _JobRunner(WorkerLink(control, to_coordinator, profiler.tracer)).run()
