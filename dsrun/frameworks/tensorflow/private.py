"""All of dsrun's uses of TensorFlow's private names, each behind a small function.

CI calls each function on the oldest and on the newest supported release of TensorFlow. A *callback*
is a Python function that a graph's PyFunc node calls. The node names it by a string, its *token*.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dsrun.frameworks.imports import needing_private_names

with needing_private_names("TensorFlow", tf.__version__):
    from tensorflow.core.framework import dataset_options_pb2, tensor_pb2
    from tensorflow.core.framework.function_pb2 import FunctionDef as FunctionDef
    from tensorflow.core.protobuf import config_pb2, data_service_pb2
    from tensorflow.core.protobuf import service_config_pb2 as service_config_pb2
    from tensorflow.python.autograph.impl import api as autograph_api
    from tensorflow.python.autograph.pyct import parser as autograph_parser
    from tensorflow.python.data.experimental.ops import data_service_ops
    from tensorflow.python.data.ops import dataset_ops, map_op, prefetch_op
    from tensorflow.python.data.ops.iterator_ops import OwnedIterator as OwnedIterator
    from tensorflow.python.data.util import nest as data_nest
    from tensorflow.python.data.util import structure
    from tensorflow.python.eager import context, core, def_function
    from tensorflow.python.framework import composite_tensor, config, errors_impl, op_def_registry
    from tensorflow.python.ops import gen_dataset_ops, script_ops
    from tensorflow.python.saved_model import nested_structure_coder
    from tensorflow.tsl.profiler.protobuf import xplane_pb2

    TensorProto = tensor_pb2.TensorProto
    DatasetOptions = dataset_options_pb2.Options
    CompositeTensor = composite_tensor.CompositeTensor
    EagerFunc = script_ops.EagerFunc
    FuncRegistry: Any = script_ops.FuncRegistry
    GeneratorState = tf.data.Dataset._GeneratorState
    eager_mode = context.eager_mode
    is_op_determinism_enabled = config.is_op_determinism_enabled
    error_class = errors_impl.exception_type_from_error_code
    _ONE_TO_ONE = (
        prefetch_op._PrefetchDataset,
        map_op._MapDataset,
        map_op._ParallelMapDataset,
        dataset_ops._OptionsDataset,
    )

_callbacks: dict[str, Callable[..., Any]] = {}


def register_callback(token: str, callback: Callable[..., Any]) -> None:
    """Make `callback` what a PyFunc node with this token runs in this process."""
    _callbacks[token] = callback  # TensorFlow's registry holds only weak references.
    script_ops._py_funcs._funcs[token] = callback


def register_eager_callback(token: str, callback: Callable[..., Any]) -> None:
    """Make `callback` what an EagerPyFunc node with this token runs in this process.

    The callback is given the device, the token and a list of the node's input tensors.
    """
    # TensorFlow passes those arguments only to an instance of EagerFunc, so the callback becomes
    # the `__call__` of a subclass.
    forwarding = type("Forwarding", (EagerFunc,), {"__call__": staticmethod(callback)})
    register_callback(token, forwarding(None, [], False))


def register_raw_callback(token: str, callback: Callable[..., list[Any]]) -> None:
    """Register an eager callback that takes the node's inputs as its arguments.

    It must return a list. That goes back to the graph without the conversions that TensorFlow
    applies to the results of a tf.py_function.
    """
    register_eager_callback(token, lambda device, token, arrays: callback(*arrays))


def registered_callback(token: str) -> Any:
    """What a PyFunc or EagerPyFunc node with this token runs in this process, or None."""
    return script_ops._py_funcs.get(token)


def wrapped_by(wrapper: Any) -> Any:
    """The user's callable in a GeneratorState or an EagerFunc."""
    return wrapper._func if isinstance(wrapper, EagerFunc) else wrapper._generator


def release_arrays() -> None:
    """Make TensorFlow let go of the NumPy arrays behind tensors that have been freed.

    TensorFlow puts that off until some eager tensor is freed, so this makes one and drops it.
    """
    with context.eager_mode():
        tf.constant(0)


@contextlib.contextmanager
def errors_without_python() -> Iterator[None]:
    """Have TensorFlow make its error for a failed callback without running Python code.

    A pending KeyboardInterrupt would be raised within that code, and pybind11 would turn it into a
    RuntimeError. So during the `with` block, the two error classes have the built-in constructor of
    Exception. An error that is made that way lacks its usual attributes, so the classes get
    defaults for them, which keep it printable.
    """
    status, unknown = core._NotOkStatusException, tf.errors.UnknownError
    status.message, status.code, status.payloads = "Interrupted.", tf.errors.UNKNOWN, {}
    unknown._message, unknown._node_def, unknown._op = "Interrupted.", None, None
    constructors = {kind: kind.__init__ for kind in (status, unknown)}
    try:
        for kind in constructors:
            kind.__init__ = Exception.__init__
        yield
    finally:
        for kind, constructor in constructors.items():
            kind.__init__ = constructor


def quick_next(iterator: Any) -> Callable[[], Any] | None:
    """A function that does `next(iterator)` for an eager iterator, at two thirds of the cost.

    It raises OutOfRangeError at the end, in place of StopIteration. The result is None if the
    elements hold anything but dense tensors.
    """
    spec, types, shapes = (
        iterator.element_spec,
        iterator._flat_output_types,
        iterator._flat_output_shapes,
    )
    if not all(type(leaf) is tf.TensorSpec for leaf in data_nest.flatten(spec)):
        return None
    resource, is_flat = iterator._iterator_resource, type(spec) is tuple
    is_flat = is_flat and all(type(item) is tf.TensorSpec for item in spec)

    def get_next() -> Any:
        tensors = gen_dataset_ops.iterator_get_next(resource, types, shapes)
        return tuple(tensors) if is_flat else data_nest.pack_sequence_as(spec, tensors)

    return get_next


def restart(iterator: Any, dataset: tf.data.Dataset) -> None:
    """Restart an iterator over `dataset`, in its own resource, which a tf.function may hold."""
    with tf.device(iterator._iterator_resource.device):
        gen_dataset_ops.make_iterator(dataset._variant_tensor, iterator._iterator_resource)


def before_iterators_are_saved(check: Callable[[tf.data.Dataset], None]) -> None:
    """Call `check` with an iterator's dataset whenever a checkpoint is to save that iterator."""
    original = OwnedIterator._serialize_to_tensors

    @functools.wraps(original)
    def serialize(iterator: Any) -> Any:
        if (dataset := getattr(iterator, "_dataset", None)) is not None:
            check(dataset)
        return original(iterator)

    OwnedIterator._serialize_to_tensors = serialize


def wrap_next_element(wrapper: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """Have `wrapper` run in place of each iterator's request for an element, also in a graph.

    It gets the iterator, and a function that makes the original request.
    """
    original = OwnedIterator._next_internal
    OwnedIterator._next_internal = lambda iterator: wrapper(iterator, lambda: original(iterator))


def is_plainly_eager() -> bool:
    """Whether operations run eagerly, and each returns only once it is done."""
    own = context.context()
    return own.executing_eagerly() and not own.is_async()


def as_array(tensor: tf.Tensor) -> np.ndarray:
    """A view of an eager tensor's own memory, which `numpy()` would copy."""
    return np.asarray(tensor._numpy(), object if tensor.dtype == tf.string else None)


def global_seeding() -> Any:
    """An object that each tf.random.set_seed replaces, or None if there is no global seed."""
    return None if context.global_seed() is None else context.context()._rng


def let_autograph_read_sent_lambdas() -> None:
    """Let AutoGraph convert a lambda that has been sent from another process.

    AutoGraph looks up a lambda's module before it reads the source file, and fails because a sent
    lambda's module is not imported here. So its parser gets an `inspect` whose `getmodule` falls
    back on an empty module.
    """

    def module_of(obj: Any) -> types.ModuleType:
        return inspect.getmodule(obj) or types.ModuleType("sent")

    autograph_parser.inspect = types.SimpleNamespace(**vars(inspect) | {"getmodule": module_of})


def can_be_traced_again(obj: Any) -> bool:
    """Whether this is a tf.function that has been traced, and that made no variables of its own."""
    return (
        type(obj) is def_function.Function
        and obj._created_variables is not None
        and not obj._created_variables
    )


def autograph_module() -> Any:
    """The module that AutoGraph's converted functions know as `ag__`, which can't be imported."""
    return autograph_api._TRANSPILER.get_extra_locals()["ag__"]


def fast_step(session: Any, feeds: Sequence[str], fetches: Sequence[str]) -> Callable[..., Any]:
    """A function that does `session.run` for these feeds and fetches, at a fraction of the cost."""
    options = config_pb2.CallableOptions(feed=feeds, fetch=fetches)
    return session._make_callable_from_options(options)


def fail_running_closures(coordinator: Any, error: Exception) -> None:
    """Make a ClusterCoordinator that is running functions cancel them, and raise `error`."""
    closures = coordinator._cluster.closure_queue
    with closures._queue_lock:
        if closures.inflight_closure_count and not closures._error:
            closures._error = error
            closures._cancellation_mgr.start_cancel()
            closures._stop_waiting_condition.notify_all()


def worker_error(code: int, message: str) -> Exception:
    """The exception that the trainer raises for a worker's error with this TensorFlow code."""
    kind = error_class(code)
    if kind is tf.errors.OutOfRangeError:  # Callers would take it for the end of the data.
        kind = tf.errors.InvalidArgumentError
    return kind(None, None, message)


def parse_trace(serialized: bytes) -> Any:
    """Parse the file that TensorFlow's profiler has written."""
    return xplane_pb2.XSpace.FromString(serialized)


def port_of(server: Any) -> int:
    """The port that a dispatcher or a worker listens on."""
    return int(server._address.rpartition(":")[2])


def local_cpu() -> str:
    """This process's own CPU, also after a strategy has connected it to a cluster."""
    return context.context().host_address_space() + "/device:CPU:0"


def connected_cluster() -> tf.train.ClusterSpec:
    """The cluster that a strategy has connected this process to."""
    return tf.train.ClusterSpec(context.get_server_def().cluster)


def job_metadata(compressed: bool, element_spec: Any, endless: bool) -> bytes:
    """The serialized metadata of a dataset, which TensorFlow's reader gets from the dispatcher."""
    metadata = data_service_pb2.DataServiceMetadata(
        compression="COMPRESSION_SNAPPY" if compressed else "COMPRESSION_OFF",
        cardinality=tf.data.INFINITE_CARDINALITY if endless else tf.data.UNKNOWN_CARDINALITY,
    )
    if element_spec is not None:
        encoded = nested_structure_coder.encode_structure(element_spec)
        metadata.element_spec = encoded.SerializeToString()
    return metadata.SerializeToString()


def parse_metadata(serialized: bytes) -> tuple[bool, Any, int]:
    """Whether a registered dataset is compressed, its element spec, and its cardinality."""
    metadata = data_service_pb2.DataServiceMetadata.FromString(serialized)
    encoded = nested_structure_coder.struct_pb2.StructuredValue.FromString(metadata.element_spec)
    spec = nested_structure_coder.decode_proto(encoded) if metadata.element_spec else None
    is_off = metadata.compression == metadata.COMPRESSION_OFF
    return not is_off, spec, metadata.cardinality


def flat_specs(element_spec: Any) -> list[tf.TensorSpec]:
    """The tensors that make up an element."""
    return structure.get_flat_tensor_specs(element_spec)


def read_job(
    service: str, dataset_id: str | bytes, job_name: str | None, element_spec: Any = None
) -> tf.data.Dataset:
    """A dataset that reads a job of a tf.data service with TensorFlow's own reader.

    By default that reader notices an epoch's end only after a second, so it is made to ask the
    dispatcher more often.
    """
    return data_service_ops._from_dataset_id(
        processing_mode="parallel_epochs",
        service=service,
        dataset_id=dataset_id,
        element_spec=element_spec,
        job_name=job_name,
        task_refresh_interval_hint_ms=100,
    )


def op_definition(op: str) -> Any:
    """The OpDef of a registered operation, or None."""
    return op_def_registry.get(op)


def serialized_graph(dataset: tf.data.Dataset) -> bytes:
    """The dataset as a GraphDef. It is empty where the graph exceeds protobuf's limit."""
    graph = dataset._as_serialized_graph(
        strip_device_assignment=True,
        external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE,
    )
    return graph.numpy()


def graph_of(dataset: tf.data.Dataset) -> bytes:
    """The dataset as a serialized GraphDef, with its stateful operations."""
    return dataset._as_serialized_graph(allow_stateful=True, strip_device_assignment=True).numpy()


def stages_of(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """A dataset and all the datasets that it reads from, each once.

    `Dataset.apply` overwrites the list of inputs that a concatenation reports, and can put the
    concatenation itself there. So inputs are also looked for among each dataset's attributes.
    """
    waiting, seen = [dataset], {id(dataset)}
    while waiting:
        yield (stage := waiting.pop())
        for other in (*stage._inputs(), *vars(stage).values()):
            if isinstance(other, tf.data.Dataset) and id(other) not in seen:
                seen.add(id(other))
                waiting.append(other)


def steps_of(dataset: tf.data.Dataset) -> list[str]:
    """The class names of the dataset and of all the datasets that it is made from."""
    return [type(dataset).__name__, *(name for one in dataset._inputs() for name in steps_of(one))]


def undistributed(value: Any) -> Any:
    """The original of a dataset that a strategy has distributed, or else the value itself."""
    is_distributed = isinstance(value, tf.distribute.DistributedDataset)
    return getattr(value, "_original_dataset", value) if is_distributed else value


def before_one_to_one_stages(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """What is left of a dataset without its final maps, prefetches and options."""
    while isinstance(dataset, _ONE_TO_ONE):
        (dataset,) = dataset._inputs()
    return dataset


def captured_by_functions(dataset: tf.data.Dataset) -> dict[str, list[tf.Tensor]]:
    """The tensors that each of the pipeline's functions captures, by the function's name."""
    functions = [f.function for stage in stages_of(dataset) for f in stage._functions()]
    return {tf.compat.as_str(f.name): list(f.captured_inputs) for f in functions}


def embedded_tensors(dataset: tf.data.Dataset) -> Iterator[tf.Tensor]:
    """The values that one stage holds: its slices, and what its functions capture."""
    yield from tf.nest.flatten(getattr(dataset, "_tensors", []))
    for function in dataset._functions():
        yield from function.function.captured_inputs
