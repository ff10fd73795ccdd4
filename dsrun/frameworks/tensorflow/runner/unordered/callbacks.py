"""The Python functions that an unordered stream's graph calls while it runs on a CPU host.

Each call names its *task*, which is one worker's share of an epoch. `Callbacks` only finds that
task and converts the arguments. The stages that make the calls are in plan.unordered, and the work
is done elsewhere:

- gates.py answers *gates* and *joins*. A gate is a filter that keeps this task's positions, which
  it gets as *masks* of flags. A join puts the workers' last few examples together into batches.
- labeller.py makes *labels* and *tokens*. A label says which examples an element holds. A token is
  an array that travels with the element, and whose release shows that it has left the pipeline.
- element_cache.py replaces cache(). Its *hits* are the elements that it holds, which it serves in
  blocks.

After a crash, `add_probes` makes a task announce each example before it works on it. If that
example kills the process again, the error can name it.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import labels, stages, tensors
from dsrun.frameworks.tensorflow.graph.nodes import GraphDef, Node, add_to, const
from dsrun.frameworks.tensorflow.graph.parallelism import make_sequential
from dsrun.frameworks.tensorflow.private import (
    FunctionDef,
    as_array,
    register_callback,
    register_raw_callback,
)
from dsrun.frameworks.tensorflow.runner.unordered.element_cache import ElementCache
from dsrun.frameworks.tensorflow.runner.unordered.gates import TaskGates
from dsrun.frameworks.tensorflow.runner.unordered.labeller import Labeller, describe
from dsrun.net.messages.data import Tracing
from dsrun.net.messages.workers import Begun, GateSizes, HasWork, NoteSuspect
from dsrun.worker.runner import WorkerLink

MASK, LABELLED_MASK = "dsrun_mask", "dsrun_labelled_mask"
OPEN_INNER_DATASET, INNER_BLOCK, LABEL_ROWS = (
    "dsrun_open_inner",
    "dsrun_inner_block",
    "dsrun_label_rows",
)
IS_OPEN = "dsrun_is_open"
PUT_ASIDE, EXCHANGE = "dsrun_put_aside", "dsrun_exchange"
NEXT_HITS, HITS, KEEP, SEAL = "dsrun_next_hits", "dsrun_hits", "dsrun_keep", "dsrun_seal"
MISSES = "dsrun_misses"
# The constant that holds a graph's task: "epoch/part", or the epoch alone where TensorFlow's own
# worker runs the graph.
TASK_NODE = "dsrun_epoch"

NOTE = "dsrun_note_suspect"
# An example's description has at most so many characters for a tensor, and so many tensors.
_LONGEST_VALUE = 300
_MOST_VALUES = 4


def start_node(gate: int) -> str:
    """The name of the constant that holds the first position that a task needs at a gate."""
    return f"dsrun_start_{gate}"


def first_pass_node(repeat: int) -> str:
    """The name of the constant that holds the first pass that a task needs of a repeat."""
    return f"dsrun_first_pass_{repeat}"


class Callbacks:
    """Answers all graphs in this process. Make one before any graph runs."""

    def __init__(self, worker: WorkerLink) -> None:
        self._worker = worker
        self._tasks: dict[bytes, TaskGates] = {}
        self._caches: list[ElementCache] = []
        for token, callback in {
            MASK: self._mask,
            LABELLED_MASK: self._labelled_mask,
            OPEN_INNER_DATASET: lambda task, *rest: self._labeller(task).open_inner_dataset(*rest),
            INNER_BLOCK: self._inner_block,
            LABEL_ROWS: lambda task, *rest: self._labeller(task).label_rows(*rest),
            IS_OPEN: self._is_open,
            PUT_ASIDE: self._put_aside,
            EXCHANGE: self._exchange,
            MISSES: self._misses,
            NEXT_HITS: self._next_hits,
            SEAL: lambda task, cache: self._tasks[task].seal(int(cache)),
            NOTE: lambda task, *rest: _note_suspect(self._gates(task), *rest),
        }.items():
            register_callback(token, callback)  # type: ignore[arg-type]
        register_raw_callback(HITS, self._hits)
        register_raw_callback(KEEP, self._keep)

    def begin(self, task: str, tracing: Tracing, begun: Begun) -> TaskGates:
        """Set up a task's gates, which answer its graph until `forget`.

        `tracing` describes the graph, and `begun` is the coordinator's word on where the task
        starts. The caches are made for the first task, and then serve all later ones.
        """
        self._caches = self._caches or [
            ElementCache(spec.name, tracing.width, self._worker.cache_room)
            for spec in tracing.caches
        ]
        gates = TaskGates(task, self._worker, tracing, begun, self._caches)
        self._tasks[task.encode()] = gates
        return gates

    def forget(self, task: str) -> None:
        self._tasks.pop(task.encode(), None)

    def _gates(self, task: bytes) -> TaskGates:
        """A task's gates. TensorFlow's own worker never calls `begin`, so that may be done here."""
        return self._tasks.get(task) or self.begin(task.decode(), Tracing(), Begun())

    def _labeller(self, task: bytes) -> Labeller:
        labeller = self._tasks[task].labeller
        assert labeller
        return labeller

    def _mask(self, call: np.ndarray, task: bytes, gate: np.ndarray) -> list[Any]:
        """Whether the pass through a gate goes on, and which of the next positions are this task's.

        `call` counts the calls of this pass. `gate` has the gate's number, and then its GateSizes.
        """
        number, *sizes = gate.tolist()
        made = self._gates(task).next_mask(number, GateSizes(*sizes), is_first=bool(call == 0))
        return [False, np.zeros(0, bool)] if made is None else [True, *made]

    def _labelled_mask(self, call: np.ndarray, task: bytes, gate: np.ndarray) -> list[Any]:
        """As `_mask`, followed by the labels and the token, which are dummies at the pass's end."""
        answer = self._mask(call, task, gate)
        return answer if answer[0] else [*answer, np.zeros(0, object), np.int64(0)]

    def _inner_block(
        self, call: np.ndarray, task: bytes, label: bytes, settings: np.ndarray, first: np.ndarray
    ) -> list[Any]:
        """Call Labeller.inner_block. The first of the `settings` is the `place` that it needs."""
        return self._labeller(task).inner_block(int(call), label, int(settings[0]), int(first))

    def _misses(self, task: bytes, cache: np.ndarray) -> np.int64:
        """How much of the pipeline before a cache to read, as a count for `take`: all or none."""
        return np.int64(-1 if self._tasks[task].caches.may_miss(int(cache)) else 0)

    def _next_hits(self, task: bytes, cache: np.ndarray, call: np.ndarray) -> list[Any]:
        """Whether a block follows, and its labels and token. `_hits` then gives its columns."""
        marks = self._tasks[task].caches.next_hits(int(cache), int(call))
        return [True, *marks] if marks else [False, np.zeros(0, object), np.int64(0)]

    def _hits(self, task: tf.Tensor, cache: tf.Tensor, call: tf.Tensor) -> list[tf.Tensor]:
        """The tensors of the block that `_next_hits` has announced in this `call`."""
        return list(self._tasks[task.numpy()].caches.hits.pop((int(cache), int(call))))

    def _keep(self, task: tf.Tensor, cache: tf.Tensor, *block: tf.Tensor) -> list[tf.Tensor]:
        """Offer a block of new elements to a cache: their labels, their sizes and their columns."""
        labels, sizes = map(as_array, block[:2])
        own = self._tasks[task.numpy()].caches.passes[int(cache)]
        own.keep(labels, np.broadcast_to(sizes, labels.shape), block[2:])
        return []

    def _is_open(self, task: bytes) -> bool:
        """Whether the coordinator has any work left for this task."""
        return bool(self._gates(task).ask(HasWork(task=task.decode())))

    def _put_aside(self, join: np.ndarray, task: bytes, *parts: bytes) -> bool:
        """Keep an example for a join. The graph calls this as a filter, so False drops it there."""
        self._gates(task).put_aside(int(join), parts)
        return False

    def _exchange(self, sizes: np.ndarray, task: bytes) -> list[np.ndarray]:
        """Call TaskGates.exchange, whose four arguments the graph passes as the array `sizes`."""
        join, unit, is_endless, width = sizes.tolist()
        return self._gates(task).exchange(join, unit, bool(is_endless), width)


def add_probes(graph: GraphDef, task: str) -> None:
    """Change a graph to work on one example at a time, and to announce each to the coordinator."""
    make_sequential(graph)
    for function in graph.library.function:
        names = [argument.name for argument in function.signature.input_arg]
        # Only a function that takes a label can say which example it has.
        if labels.LABEL in names and function.node_def:
            _add_probe(function, names.index(labels.LABEL), task)


def _add_probe(function: FunctionDef, width: int, task: str) -> None:
    """Make a function announce its example before all else, and withdraw that when it is done.

    Its first `width` arguments are the example's tensors.
    """
    arguments = [(a.name, tf.as_dtype(a.type)) for a in function.signature.input_arg[:width]]
    shown = [(name, dtype) for name, dtype in arguments if tensors.is_seen(dtype)]
    types = [tf.string, *(dtype for _, dtype in shown)]

    def announce(*given: Node) -> Node:
        return stages.callback(NOTE, [(const(task, tf.string), tf.string), *zip(given, types)], [])

    function.signature.is_stateful = True
    work = list(function.node_def)
    before = add_to(function, [labels.LABEL, *(name for name, _ in shown)], announce)[0]
    add_to(function, [], lambda: announce(const(b"", tf.string)))
    after = function.node_def[-1]
    # Control inputs make the function's own nodes run after the first call, and before the second.
    for node in work:
        node.input.append(f"^{before.partition(':')[0]}")
        after.input.append(f"^{node.name}")
    function.signature.control_output.append(after.name)
    function.control_ret[after.name] = after.name


def _note_suspect(gates: TaskGates, label: bytes, *values: Any) -> list[Any]:
    """Tell the coordinator which example is being worked on. An empty label means none."""
    if gates.labeller:
        shown = ", ".join(map(_shown, values[:_MOST_VALUES]))
        text = f"{describe(label, gates.width)}, which is {shown}" if label else ""
        gates.ask(NoteSuspect(label, text, gates.labeller.tracker.has_made, task=gates.name))
    return []


def _shown(value: Any) -> str:
    """The first few values of an array, as short text."""
    array = np.array(value, object if isinstance(value, bytes) else None)
    text = repr(array.ravel()[:8].tolist() if array.ndim else array.item())
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
