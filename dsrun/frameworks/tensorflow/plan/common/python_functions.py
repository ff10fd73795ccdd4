"""Sends a pipeline's Python functions along with its graph.

A graph names each tf.py_function, tf.numpy_function or generator by a *token*, which means
something only in the process that made it. `attach` pickles those functions into the graph, and
redirects each call to the worker's copy. The other end is runner.common.python_calls: a *runner* is
the process that runs the graph on a worker, and a *task* is one run of the graph.

While the functions are pickled, `CodeInspection` looks through them for what a copy would get
wrong. `stateful` finds the functions that must stay in the trainer instead, such as one that counts
its calls in a global.
"""

from __future__ import annotations

import dataclasses
import dis
import importlib.util
import os
import sys
import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dsrun import randomness
from dsrun.bounded import BoundedDict
from dsrun.errors import PipelineError
from dsrun.frameworks.python.inheritance import pickling, settings
from dsrun.frameworks.python.inheritance.own_modules import is_own
from dsrun.frameworks.python.inheritance.settings import Settings, Surroundings
from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph import labels, stages
from dsrun.frameworks.tensorflow.graph.nodes import (
    Node,
    const,
    function_output,
    make,
    rewrite,
    walk,
)
from dsrun.frameworks.tensorflow.plan.common.operations import (
    PYTHON_CALLS,
    Functions,
    is_dataset,
    public_name,
)
from dsrun.frameworks.tensorflow.plan.common.serialization import GRAPH_LIMIT_BYTES
from dsrun.frameworks.tensorflow.runner.common import python_calls
from dsrun.frameworks.tensorflow.runner.common.python_state import Variable, Watch
from dsrun.net import blobs

Callables = dict[bytes, Any]  # By token.

# What has been found out about the program's functions, by their tokens, for later plans: the names
# of the variables that workers have seen one change, and why one can't be pickled.
_CHANGING_VARIABLES: BoundedDict[bytes, frozenset[str]] = BoundedDict(10_000)
_UNSENDABLE: BoundedDict[bytes, str] = BoundedDict(10_000)

# A TensorFlow variable for the number under which the runner has loaded this graph's functions.
# Each task has its own variables, and any function can find one by name, however deeply nested.
_HANDLE = make(
    "VarHandleOp",
    shared_name="dsrun_python",
    dtype=tf.int64,
    shape=tf.compat.v1.AttrValue(shape=tf.TensorShape([1]).as_proto()),
)


def tokens_of(node: Node, functions: Functions, ops: Collection[str] = PYTHON_CALLS) -> list[bytes]:
    """The tokens of the Python functions that a node calls through one of these operations."""
    inner = (each for function in functions.reached(node) for each in function.node_def)
    return [call.attr["token"].s for call in inner if call.op in ops]


def callables(root: Node, functions: Functions) -> Callables:
    """The pipeline's Python functions, by their tokens.

    TensorFlow forgets such a function unless something holds it, as the result does.
    """
    calls = ((token, node) for node in walk(root) for token in tokens_of(node, functions))
    return {token: _look_up(token.decode(), node) for token, node in calls}


class Step(NamedTuple):
    """An operation of the pipeline whose Python code may keep state.

    A tf.numpy_function with stateful=False promises that it keeps none, and so is not in `tokens`.
    """

    tokens: list[bytes]
    is_source: bool  # It is a from_generator at the start of the pipeline.


def steps_among(nodes: Sequence[Node], functions: Functions) -> list[Step]:
    """A Step for each of the nodes whose Python code may keep state."""
    found = ((tokens_of(n, functions, PYTHON_CALLS - {"PyFuncStateless"}), n) for n in nodes)
    return [Step(tokens, functions.is_generator(node)) for tokens, node in found if tokens]


def note_state(step: Step, names: Collection[str]) -> None:
    """Records that a step changes these variables, so that later plans keep it in the trainer."""
    _CHANGING_VARIABLES.update(dict.fromkeys(step.tokens, frozenset(names)))


def has_new_state(sent: SentFunctions) -> bool:
    """Whether a step that workers run has been found to keep state since it was sent."""
    return any(step.tokens[0] in _CHANGING_VARIABLES for step in sent.steps)


def stateful(root: Node, functions: Functions, found: Callables) -> dict[bytes, str]:
    """Why each Python function must stay in the trainer, by token, for those that must.

    Such a function changes a Python variable, uses one that another function changes, or can't be
    pickled. A variable counts as changing if a worker has seen it change, if it leads to an
    iterator or a dataset, or if a from_generator's code applies += to it. `found` has all
    functions, by token.
    """
    steps, changing = steps_among(walk(root), functions), set[Variable]()
    # A Watch finds the variables, iterators and code that some functions refer to.
    watches = [Watch([found[token] for token in step.tokens]) for step in steps]
    for step, watch in zip(steps, watches):
        names = set(_CHANGING_VARIABLES.get(step.tokens[0], ()))
        # A generator's code is searched beforehand. Running it on a worker, to see whether it
        # changes anything, might take elements from a queue for good.
        if step.is_source:
            names.update(name for code in watch.codes for name in incremented_names(code))
        changing |= watch.iterators | {each for each in watch.variables if each.name in names}
    reasons = {token: _UNSENDABLE[token] for token in found if token in _UNSENDABLE}
    for step, watch in zip(steps, watches):
        used = {each.name for each in changing & (watch.variables | watch.iterators)}
        if used := used or set(_CHANGING_VARIABLES.get(step.tokens[0], ())):
            why = f"its Python code has state in {', '.join(sorted(used))}"
            reasons |= dict.fromkeys(step.tokens, why)
    return reasons


def _look_up(token: str, caller: Node) -> Any:
    """The Python function that TensorFlow has registered under this token, for `caller`."""
    if token.startswith("dsrun"):
        raise PipelineError(
            "This pipeline already reads from a dsrun service, and can't be sent again. Send the "
            "whole pipeline once, or leave this part of it in the trainer."
        )
    if (function := private.registered_callback(token)) is None:
        raise PipelineError(
            f"The function of {public_name(caller.op)} calls Python code that this process does "
            "not have, as happens when a saved model holds a tf.py_function. Build it again here."
        )
    return function


class UnsendableError(PipelineError):
    """Some Python functions can't be pickled. Later plans keep them in the trainer, if they can."""


class SentFunctions(NamedTuple):
    """The Python functions of one graph, and all else that is needed to pickle them again."""

    functions: Callables
    steps: list[Step]  # Runners watch these for changes of state.
    is_tolerant: bool  # Their errors may be swallowed by an ignore_errors.
    key: bytes  # The service's key, which signs the pickle.
    folder: bytes  # Where relative paths start.


def attach(
    work: Node,
    undivided: Node,
    functions: Functions,
    key: bytes,
    folder: bytes,
    *,
    tolerant: bool = False,
    watched: Sequence[Step] = (),
) -> tuple[Node, SentFunctions, CodeInspection]:
    """Makes the graph `work` carry its Python functions, and call the copies that it loads.

    Returns the new graph, what it carries, and what was found in that code.

    The functions are looked for in `undivided`, which has the user's steps as they were before
    dsrun wrapped them in functions of its own. `key` signs the pickle, and `folder` is where
    relative paths start. `tolerant` says that errors are ignored after `work`. Workers report it if
    one of the `watched` steps changes its state.
    """
    nodes = walk(undivided)
    reached = {f.signature.name: f for node in nodes for f in functions.reached(node)}
    found = callables(undivided, functions)
    tolerant |= any(map(functions.ignores_errors, nodes))
    sent = SentFunctions(found, list(watched), tolerant, key, folder)
    try:
        parts, inspection = _pickled(sent)
    except PipelineError as error:
        raise _note_unsendable(sent, error) from error.__cause__
    # Each large array is a constant of its own, so it is sent again only if it has changed.
    signed, *apart = ((const(np.frombuffer(part, np.uint8), tf.uint8), tf.uint8) for part in parts)
    arguments = [signed, (const(folder, tf.string), tf.string), *apart]
    # This unpickles the functions. It runs when a task starts, where no ignore_errors() can hide
    # that it failed.
    handle = stages.callback(python_calls.LOAD, arguments, [tf.int64])
    numbers = {token: number for number, token in enumerate(found)}
    # The graph functions that call Python, directly or not. A node whose operation is a function's
    # name calls that function, so `ops` of such a node gives all operations in it.
    callers = {name for name in reached if functions.ops(Node(name)) & PYTHON_CALLS}
    # A node's `defines` are functions that it adds to the graph's library. The redirected functions
    # keep their names, and so replace the originals there.
    loading = dataclasses.replace(
        make("AssignVariableOp", _HANDLE, handle, dtype=tf.int64),
        defines=tuple(_redirected(reached[name], numbers) for name in reached if name in callers),
    )
    source = next(filter(is_dataset, walk(work)))

    def change(node: Node) -> Node:
        """Makes the first dataset wait for the loading, and redirects dsrun's own copies too.

        Such a copy of a user's function has the original's name, followed by labels.COPY.
        """
        controls = (*node.controls, loading) if node is source else node.controls
        if node is not source and not node.defines:
            return node
        defines = tuple(
            _redirected(f, numbers) if f.signature.name.partition(labels.COPY)[0] in callers else f
            for f in node.defines
        )
        return dataclasses.replace(node, controls=controls, defines=defines)

    return rewrite(work, change), sent, inspection


def digest(sent: SentFunctions) -> str:
    """A digest of the functions as they would be sent now, or "" if they can't be pickled.

    It leaves out the installed packages, since comparing those would take too long.
    """
    try:
        return blobs.name_of(_pickled(sent, with_packages=False)[0])
    except PipelineError:
        return ""


def _pickled(
    sent: SentFunctions, *, with_packages: bool = True
) -> tuple[list[Any], CodeInspection]:
    """Pickles the functions, and tells what was found in them on the way.

    The list has the signed pickle, and then the large buffers that it leaves out.

    `pickling.dumps` may take several attempts, as when it meets a global that can't be pickled and
    starts again without it. With `is_strict`, it raises instead if the sent code names that global.
    """
    attempts: list[CodeInspection] = []
    steps = [[sent.functions[token] for token in step.tokens] for step in sent.steps]

    def contents() -> pickling.Contents:
        """What to pickle. It is called for each attempt, and each gets a fresh inspection."""
        attempts.append(inspection := CodeInspection(ignores_errors=sent.is_tolerant))
        # `found` is pickled after the functions, by when the inspection has filled its first two
        # items. `Settings` carries the settings of the libraries that the trainer has imported.
        found = inspection.late_imports, inspection.generators, Settings(with_torch=False)
        # `first` opens the pickle. `Surroundings` carries the working directory, the import path
        # and the environment variables, which must be in place before the functions' imports run.
        surroundings = Surroundings(settings.to_send(sent.key), os.fsdecode(sent.folder))
        first = surroundings, list(sent.functions.values()), steps
        return pickling.Contents(first, found, inspection.substitute)

    what = "this pipeline's Python code"
    data, apart, _ = pickling.dumps(
        contents,
        sent.key,
        what,
        keeps_apart=True,
        is_strict=True,
        # `tuple` is a callback that does nothing. With None, installed packages are not searched
        # for changes that the program has made to them.
        on_code_pickled=tuple if with_packages else None,
    )
    # One megabyte is left for the rest of the graph.
    if (size := len(data) + sum(part.nbytes for part in apart)) > GRAPH_LIMIT_BYTES - 2**20:
        raise PipelineError(
            f"This pipeline's Python code holds {size:,} bytes of data, and a TensorFlow graph "
            "can't exceed 2 GB. Have the code read the data from files."
        )
    return [data, *apart], attempts[-1]


def _note_unsendable(sent: SentFunctions, error: PipelineError) -> PipelineError:
    """Records which functions can't be pickled on their own, and returns the error to raise.

    That is an UnsendableError if any was found, which has the planner try again, or else `error`.
    """
    for token, function in sent.functions.items():
        try:
            _pickled(sent._replace(functions={token: function}, steps=[]), with_packages=False)
        except PipelineError as own:
            _UNSENDABLE[token] = str(own).replace("Can't", "dsrun can't").rstrip(".")
            error = UnsendableError(str(error))
    return error


def _redirected(original: Any, numbers: dict[bytes, int]) -> Any:
    """A copy of a graph function, whose Python calls go to the runner's copies of that code.

    Each call gets the token of one fixed callback of the runner, and two more arguments in front:
    the value of _HANDLE, and the number that `numbers` has for the old token.
    """
    function = private.FunctionDef()
    function.CopyFrom(original)
    # TensorFlow might run a stateless function early, before the Python code has been loaded.
    function.signature.is_stateful = True

    def add(name: str, node: Node, *inputs: str) -> str:
        function.node_def.add(name=name, op=node.op, input=inputs, attr=node.attrs)
        return function_output(name, node.op)

    calls = [node for node in function.node_def if node.op in PYTHON_CALLS]
    for call in [node for node in calls if node.attr["token"].s in numbers]:
        variable = add(f"{call.name}/dsrun_variable", _HANDLE)
        handle = add(f"{call.name}/dsrun_handle", make("ReadVariableOp", dtype=tf.int64), variable)
        number = add(f"{call.name}/dsrun_number", const(numbers[call.attr["token"].s]))
        call.input[:] = [handle, number, *call.input]
        types_in = call.attr["Tin"].list.type
        types_in[:] = [tf.int64.as_datatype_enum] * 2 + list(types_in)
        eager = call.op == "EagerPyFunc"
        call.op = call.op if eager else "PyFunc"
        call.attr["token"].s = (python_calls.CALL_EAGERLY if eager else python_calls.CALL).encode()
    return function


class CodeInspection:
    """Looks at each object that is pickled, for what a worker's copy would get wrong.

    It collects three things:

    - `late_imports` are the packages that the user's functions import only when they run. A runner
      checks that it has those, since ignore_errors would hide the ImportError.
    - `counters` are the outer variables and attributes that those functions change with +=, which
      the user is warned of.
    - `generators` are the random generators other than the global ones, which need new seeds.
    """

    def __init__(self, ignores_errors: bool) -> None:
        """With `ignores_errors` it is stricter, since a failing call would lose data unseen."""
        self._ignores_errors = ignores_errors
        self.late_imports = _Names()
        self.counters: list[str] = []
        self.generators: list[Any] = []

    def substitute(self, obj: Any) -> Any:
        """Looks at an object that is about to be pickled, as a pickler's reducer_override does.

        It returns how to rebuild the object, or NotImplemented to have it pickled as usual.
        """
        if isinstance(obj, types.FunctionType) and is_own(obj.__globals__.get("__name__", "")):
            if obj.__name__ != "__init__":
                self.counters += [
                    f"{name} in {obj.__name__}" for name in incremented_names(obj.__code__)
                ]
            if self._ignores_errors:
                self.late_imports.update(filter(_is_importable, _imported(obj.__code__)))
        # An object often holds the very dataset that its method is mapped over, and never reads it.
        # So a dataset is replaced by an object that raises when it is used, unless ignore_errors
        # could hide that error.
        if isinstance(obj, tf.data.Dataset) and not self._ignores_errors:
            return python_calls.DatasetLeftBehind, ()
        if type(obj) in randomness.generator_types() and obj not in randomness.global_generators():
            self.generators.append(obj)
        return python_calls.substitute(obj)


class _Names(set[str]):
    """A set that is pickled as a sorted list.

    It comes after the functions in the pickle, so all of its names have been added by then.
    """

    def __reduce__(self) -> Any:
        return list, (sorted(self),)


def _imported(code: types.CodeType) -> Iterator[str]:
    """The top-level packages that the code, or a function inside it, imports when it runs."""
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME":
            yield step.argval.partition(".")[0]
        elif isinstance(step.argval, types.CodeType):
            yield from _imported(step.argval)


def _is_importable(name: str) -> bool:
    return bool(name) and (name in sys.modules or importlib.util.find_spec(name) is not None)


def incremented_names(code: types.CodeType) -> Iterator[str]:
    """The globals, outer variables and attributes that the code changes with +=."""
    # For an attribute, Python swaps the top of the stack between the addition and the store.
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("ROT_TWO", "SWAP")]
    for step, store in zip(steps, steps[1:]):
        adds = step.opname == "INPLACE_ADD" or (step.opname, step.argrepr) == ("BINARY_OP", "+=")
        is_outer = store.opname == "STORE_DEREF" and store.argval in code.co_freevars
        if adds and (is_outer or store.opname in ("STORE_GLOBAL", "STORE_ATTR")):
            yield store.argval
