"""Importing this makes `dsrun advise` see tf.data iterators, also within Keras's graphs.

`dsrun advise` runs the user's program, and measures how long its training loop waits for data. This
module wraps the methods of TensorFlow's iterator, and reports to a `Loop` when the program asks for
a batch and when it gets one. Within a graph, callbacks before and after the iterator's operation do
that. `SESSION` collects this process's reports for the `dsrun advise` command (see
frameworks.watching.loops).
"""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.watching.costs import CostMeter
from dsrun.frameworks.watching.loops import SESSION, Loop
from dsrun.net.messages.advice import Examined, LoadCost, LoopTimes
from dsrun.process import threads

_ENTER, _LEAVE = "dsrun_watch_enter", "dsrun_watch_leave"
# An operation whose name holds one of these words runs Python or has state.
_STATEFUL = "PyFunc", "Variable", "Table", "VarHandle"
# A profile lasts for _TRACED_S. If it has then seen some batches but fewer than _TRACED_BATCHES, it
# goes on until it has that many, or for _LONGEST_TRACE_S.
_TRACED_S, _LONGEST_TRACE_S, _TRACED_BATCHES = 1.5, 10.0, 8
# If Python functions compute for more than this share of the time, their threads mostly wait for
# the interpreter lock.
_BUSY_LOCK = 0.7

_loops: dict[Any, _PipelineLoop] = {}  # By a pipeline's element spec, steps and cardinality.
# A graph knows an iterator only by its element spec, so it reports to the latest loop with that.
_latest_by_spec: dict[bytes, _PipelineLoop] = {}


class _PipelineLoop(Loop):
    """Measures the program's loop over one tf.data pipeline.

    Pipelines that are alike count as one, since a program may build a new one for each epoch.
    """

    reading: _PipelineLoop | None = None  # The one that was last asked for a batch.
    dataset: tf.data.Dataset
    # The batches that tf.data is taken to make ahead, and the count of those that were asked for.
    prefetched, delivered = 2, 0

    @functools.cached_property
    def meter(self) -> CostMeter:
        """Measures the time in the pipeline's Python functions."""
        SESSION.keep_reporting(f"{self.times.key}-python", self._python_cost)
        self._metered_since = time.monotonic()
        return CostMeter(self.times.key)

    def _python_cost(self) -> LoadCost:
        """The cost of the pipeline's Python functions so far.

        Where they keep the interpreter lock busy, their waiting is for that lock and not for files.
        It then counts as computing.
        """
        cost = self.meter.cost()
        cost.batches, cost.holds_the_lock = self.delivered, True
        if cost.computing_s > _BUSY_LOCK * (time.monotonic() - self._metered_since):
            cost.waiting_s = 0.0
            for entry in cost.entries:
                entry.computing_s, entry.waiting_s = entry.computing_s + entry.waiting_s, 0.0
        return cost

    def enter(self, pull: Callable[[], Any] | None = None, ahead: Any = None) -> None:
        _PipelineLoop.reading = self
        self.delivered += 1
        super().enter(pull, ahead)

    def may_read_ahead(self) -> bool:
        """Whether reading ahead is harmless, since the pipeline has no state and runs no Python."""
        with contextlib.suppress(tf.errors.OpError):
            graph = self._graph()
            nodes = [*graph.node, *(n for each in graph.library.function for n in each.node_def)]
            return not any(word in node.op for node in nodes for word in _STATEFUL)
        return False

    def await_device(self) -> None:
        if tf.executing_eagerly() and threading.current_thread() is threading.main_thread():
            tf.test.experimental.sync_devices()

    def arrays_of(self, batch: Any) -> list[int]:
        return [int(_size_bytes(batch))]

    def examine(self) -> None:
        """Start a thread that profiles the pipeline, and reports how the service would plan it.

        Of the ranks that run the same pipeline, only the first to claim it does so.
        """
        if SESSION.claim(f"{self.times.key}-alone"):
            thread = threads.start("examiner", self._examine, self._note_obstacle)
            SESSION.before_exit.append(thread.join)

    def _graph(self) -> Any:
        return tf.compat.v1.GraphDef.FromString(private.graph_of(self.dataset))

    def _examine(self) -> None:
        """Profile the pipeline, plan it for two workers, and report what limits that plan."""
        from dsrun.frameworks.tensorflow.plan import explain, planner
        from dsrun.frameworks.tensorflow.plan.common import plan

        with contextlib.suppress(tf.errors.OpError):  # The program has a profiler of its own.
            self._trace()
        setting = plan.Setting(
            2, reader=plan.OrderCapableReader(), wants_labels=True, is_dry_run=True
        )
        SESSION.write(
            self.times.key,
            Examined(self.times.key, *explain.limits(planner.make_plan(self.dataset, setting))),
        )

    def _note_obstacle(self, error: Exception) -> None:
        """Report the error with which `_examine` has failed, as why the service can't be used."""
        SESSION.write(self.times.key, Examined(self.times.key, str(error)))

    def _trace(self) -> None:
        """Profile the pipeline's operations while the program goes on reading, and report them."""
        from dsrun.frameworks.tensorflow.runner.common import profiler

        profiler.graphs.append(self._graph())
        with profiler.tracer() as entries:
            start, first, cpu_s = time.monotonic(), self.delivered, time.process_time()
            while (took_s := time.monotonic() - start) < _LONGEST_TRACE_S:
                if took_s > _TRACED_S and self.delivered - first not in range(1, _TRACED_BATCHES):
                    break
                time.sleep(_TRACED_S / 10)
            batches, cpu_s = self.delivered - first, time.process_time() - cpu_s
        # An operation's time includes its waiting for a core. So the times are scaled down until
        # they add up to no more than the CPU time that the process has used.
        share = min(1.0, cpu_s / max(sum(entry.computing_s for entry in entries), 1e-9))
        for entry in entries:
            entry.computing_s *= share
        times_s = sum(e.computing_s for e in entries), sum(e.waiting_s for e in entries)
        SESSION.write(
            f"{self.times.key}-traced", LoadCost(self.times.key, batches, *times_s, entries)
        )


def _size_bytes(element: Any) -> tf.Tensor:
    """The size of an element's tensors, eagerly or in a graph."""

    def size(tensor: tf.Tensor) -> tf.Tensor:
        if tensor.dtype == tf.string:
            return tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64))
        return tf.size(tensor, tf.int64) * tensor.dtype.size

    tensors = filter(tf.is_tensor, tf.nest.flatten(element, expand_composites=True))
    return tf.add_n([tf.constant(0, tf.int64), *map(size, tensors)])


def _init_iterator(iterator: Any, dataset: Any = None, *arguments: Any, **options: Any) -> None:
    """Replaces the iterator's __init__, and begins a pass of its pipeline's loop."""
    start = time.perf_counter()
    _own_init(iterator, dataset, *arguments, **options)
    # Subclasses, such as the iterators of dsrun's own datasets, are not watched.
    if dataset is None or type(iterator) is not private.OwnedIterator or not tf.executing_eagerly():
        return
    spec = str(dataset.element_spec).encode()
    if (kind := (spec, *private.steps_of(dataset), int(dataset.cardinality()))) not in _loops:
        name = f"tf.data #{len(_loops) + 1}" if _loops else "tf.data"
        _loops[kind] = _PipelineLoop(LoopTimes(f"tf{len(_loops)}", name))
    loop = iterator._dsrun_loop = _latest_by_spec[spec] = _loops[kind]
    loop.dataset, iterator._dsrun_ahead = dataset, collections.deque()
    loop.begin_pass(time.perf_counter() - start)


def _next(iterator: Any, pull: Callable[[], Any]) -> Any:
    """Wraps each request for an iterator's next element, which `pull` gives."""
    if not tf.executing_eagerly():
        return _in_graph(iterator, pull, lambda element: (True, _size_bytes(element)))
    loop = vars(iterator).get("_dsrun_loop")
    return loop.next(pull, iterator._dsrun_ahead) if loop else pull()


def _next_as_optional(iterator: Any) -> Any:
    """Replaces the iterator's get_next_as_optional, so that those requests are timed too.

    Eagerly it goes through `get_next`, which is timed already.
    """

    def measures(found: Any) -> tuple[Any, Any]:
        size = tf.cond(
            found.has_value(), lambda: _size_bytes(found.get_value()), lambda: _size_bytes(())
        )
        return found.has_value(), size

    if not tf.executing_eagerly():
        return _in_graph(iterator, lambda: _own_next_as_optional(iterator), measures)
    try:
        return tf.experimental.Optional.from_value(iterator.get_next())
    except tf.errors.OutOfRangeError:
        return tf.experimental.Optional.empty(iterator.element_spec)


def _in_graph(iterator: Any, pull: Callable[[], Any], measures: Callable[[Any], Any]) -> Any:
    """Put the operations of `pull` between the callbacks that time them.

    `measures` gives whether the result has an element, and its size.
    """

    def call(token: str, *more: Any) -> Any:
        with tf.device("CPU"):
            inputs = [str(iterator.element_spec), *more]
            return tf.raw_ops.PyFunc(input=inputs, token=token, Tout=[tf.bool])

    with tf.control_dependencies(call(_ENTER)):
        result = pull()
    call(_LEAVE, *measures(result))
    return result


def _loop_with(spec: Any) -> _PipelineLoop | None:
    return _latest_by_spec.get(np.asarray(spec, object).item())


def _enter(spec: Any) -> bool:
    """The callback by which a graph tells that it is about to ask for a batch."""
    if loop := _loop_with(spec):
        loop.enter()
    return True


def _leave(spec: Any, has_batch: Any, size_bytes: Any) -> bool:
    """The callback by which a graph tells that it has a batch, or has found that none is left."""
    if loop := _loop_with(spec):
        if has_batch:
            loop.note_size([int(size_bytes)])
        loop.leave(bool(has_batch))
    return True


def _call_python(registry: Any, token: str, *arguments: Any) -> Any:
    """Replaces TensorFlow's call of a Python function, to charge it to the loop that is reading."""
    loop = _PipelineLoop.reading
    if not loop or token in (_ENTER, _LEAVE):
        return _own_call_python(registry, token, *arguments)
    return loop.meter.call(_own_call_python, registry, token, *arguments)


_own_init, private.OwnedIterator.__init__ = private.OwnedIterator.__init__, _init_iterator
_own_next_as_optional = private.OwnedIterator.get_next_as_optional
private.OwnedIterator.get_next_as_optional = _next_as_optional
_own_call_python, private.FuncRegistry.__call__ = private.FuncRegistry.__call__, _call_python
private.wrap_next_element(_next)
private.register_callback(_ENTER, _enter)
private.register_callback(_LEAVE, _leave)
