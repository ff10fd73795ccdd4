"""Makes random numbers depend on an element's place in the stream, not on which worker has it.

The steps must work on one element at a time. Before each element, a TensorFlow variable is set to
that element's *key*, a number that follows from its position. Each random operation is replaced by
its *twin*, the stateless form of it, such as StatelessRandomUniform for RandomUniform. A twin is
seeded by the key, and by a *counter* of how often it has run for this element, so that the draws in
a loop differ.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import stages
from dsrun.frameworks.tensorflow.graph.nodes import (
    AttrValue,
    Library,
    Node,
    const,
    make,
    replace_in,
    signature,
)
from dsrun.frameworks.tensorflow.plan.common import determinism
from dsrun.frameworks.tensorflow.plan.common.operations import draws_random_numbers
from dsrun.frameworks.tensorflow.private import FunctionDef, op_definition
from dsrun.randomness import derive

# For each random operation: its twin, and the index of the seed among the twin's inputs.
TWINS = {
    "RandomUniform": ("StatelessRandomUniform", 1),
    "RandomUniformInt": ("StatelessRandomUniformInt", 1),
    "RandomStandardNormal": ("StatelessRandomNormal", 1),
    "TruncatedNormal": ("StatelessTruncatedNormal", 1),
    "Multinomial": ("StatelessMultinomial", 2),
    "SampleDistortedBoundingBoxV2": ("StatelessSampleDistortedBoundingBox", 3),
    "RandomGamma": ("StatelessRandomGammaV2", 1),
    "RandomPoissonV2": ("StatelessRandomPoisson", 1),
    "RandomShuffle": ("StatelessShuffle", 1),
}
# The attributes that have another name in the twin, by the original operation.
_RENAMED = {
    "RandomUniformInt": {"Tout": "dtype"},
    "RandomGamma": {"T": "dtype", "S": "T"},
    "RandomPoissonV2": {"R": "Rtype", "S": "T"},
}
PHILOX = 1  # TensorFlow's number for the random algorithm of that name.


def _variable(name: str) -> Node:
    """An int64 scalar variable. All nodes with this name share it, in whichever function."""
    return make("VarHandleOp", shared_name=name, dtype=tf.int64, shape=AttrValue(shape={}))


class StatelessOps:
    """Copies graph functions, so that their random numbers come from the key.

    `library` has the copies, under the names of the originals.
    """

    def __init__(self, functions: Sequence[FunctionDef]) -> None:
        self._counters = 0
        self.library: Library = {f.signature.name: self._keyed(f) for f in functions}

    def _keyed(self, original: FunctionDef) -> FunctionDef:
        """A copy of the function, with twins, and with seeds for the shuffles that have none.

        Its loops run one iteration at a time, so that the counters go up in a fixed order.
        """
        function = FunctionDef()
        function.CopyFrom(original)
        for node, first in determinism.unseeded_orders(function):
            replace_in(function, node, functools.partial(self._seeded, as_node(node), first))
        for node in [node for node in function.node_def if node.op in TWINS]:
            replace_in(function, node, functools.partial(self._twin, as_node(node)))
        for node in function.node_def:
            if "parallel_iterations" in node.attr:
                node.attr["parallel_iterations"].i = 1
        return function

    def _next_seeds(self) -> list[Node]:
        """The two seeds for one more random operation, which gets a new counter.

        The first is the key. The second is the counter plus a hash of the counter's number, so that
        two operations don't draw alike. The hash is halved to keep the sum within int64.
        """
        self._counters += 1
        counter = _variable(f"dsrun_counter_{self._counters}")
        count = make("ResourceCountUpTo", counter, limit=stages.ENDLESS, T=tf.int64)
        key = make("ReadVariableOp", _variable("dsrun_key"), dtype=tf.int64)
        return [key, make("AddV2", count, const(derive(self._counters) >> 1), T=tf.int64)]

    def _seeded(self, shuffle: Node, first: int, *inputs: Node) -> Node:
        """A shuffle with seeds from the key. `first` is the index of its first seed input."""
        seeded = (*inputs[:first], *self._next_seeds(), *inputs[first + 2 :])
        return dataclasses.replace(shuffle, inputs=seeded)

    def _twin(self, random: Node, *inputs: Node) -> Node:
        """The stateless form of a random operation, on the same inputs."""
        (op, place), renamed = TWINS[random.op], _RENAMED.get(random.op, {})
        attrs: dict[str, Any] = {renamed.get(key, key): v for key, v in random.attrs.items()}
        attrs["Tseed"] = tf.int64
        seed = [make("Pack", *self._next_seeds(), N=2, T=tf.int64)]
        # This twin takes a key of one number, a counter of two, and an algorithm instead of a seed.
        if random.op == "RandomShuffle":
            key = make("Bitcast", seed[0], T=tf.int64, type=tf.uint64)
            first = stages.row_of(key, tf.uint64, const([0]))
            counter = make("Mul", key, const([0, 1], tf.uint64), T=tf.uint64)
            seed = [first, counter, const(PHILOX, tf.int32)]
        # The originals append their parameter's shape to the one that they are given. Their twins
        # must be given the whole shape.
        elif random.op in ("RandomGamma", "RandomPoissonV2"):
            given = attrs["Rtype" if "Rtype" in attrs else "dtype"]
            more = make("Shape", inputs[1], T=given, out_type=attrs["T"])
            axis = const(0, tf.int32)
            inputs = (make("ConcatV2", inputs[0], more, axis, N=2, T=attrs["T"]), *inputs[1:])
        known = {attr.name for attr in op_definition(op).attr}
        attrs = {key: value for key, value in attrs.items() if key in known}
        return make(op, *inputs[:place], *seed, *inputs[place:], **attrs)

    def with_keys(
        self,
        dataset: Node,
        first_key: Callable[[], Node],
        generators: Sequence[Node],
        on_key: Callable[[Node], Node] | None,
    ) -> Node:
        """Makes the dataset set the next key, and reset the counters, before each element.

        The keys count up from the node that `first_key` builds, which is evaluated each time that
        the dataset is started. `generators` are the variables of the user's random generators,
        which are set from the key too. `on_key` builds one more operation to run for each key.
        """

        def count(_: Node) -> Node:
            bounds = first_key(), const(stages.ENDLESS), const(1)
            return make("RangeDataset", *bounds, **signature([stages.INDEX]))

        def reset(key: Node, *handles: Node) -> list[Node]:
            values = {_variable("dsrun_key"): key}
            values |= {_variable(f"dsrun_counter_{n + 1}"): const(0) for n in range(self._counters)}
            steps = [make("AssignVariableOp", *pair, dtype=tf.int64) for pair in values.items()]
            for number, (handle, generator) in enumerate(zip(handles, generators)):
                dtype = generator.attrs["dtype"]
                state = _generator_state(generator, key, number)
                steps.append(make("AssignVariableOp", handle, state, dtype=dtype))
            steps += [on_key(key)] if on_key else []
            return [dataclasses.replace(make("Identity", key, T=tf.int64), controls=tuple(steps))]

        keys = stages.flat_mapped(stages.counting(1), [stages.INDEX], count)
        captured = [(generator, tf.resource) for generator in generators]
        resets = stages.mapped(keys, [stages.INDEX], reset, captured)
        # A zip reads its inputs in order, so each reset runs just before its element is read.
        return stages.mapped(stages.zipped(resets, dataset), dataset.specs, lambda _, *rest: rest)


def as_node(definition: Any) -> Node:
    """A NodeDef's operation and a copy of its attributes, without its inputs."""
    return Node(
        definition.op,
        attrs={k: AttrValue.FromString(v.SerializeToString()) for k, v in definition.attr.items()},
    )


def _generator_state(generator: Node, key: Node, number: int) -> Node:
    """A state for the user's random generator of this number, derived from the key."""
    shape = const(tf.TensorShape(generator.attrs["shape"].shape).as_list())
    seed = make("Pack", key, const(-1 - number), N=2, T=tf.int64)
    types = {"dtype": tf.int64, "T": tf.int64, "Tseed": tf.int64}
    drawn = make("StatelessRandomUniformInt", shape, seed, const(0), const(2**30), **types)
    return make("Cast", drawn, SrcT=tf.int64, DstT=generator.attrs["dtype"])


def seeds_in(functions: Sequence[FunctionDef]) -> list[tuple[int, int]]:
    """The pair of seeds of each random operation in the functions. (0, 0) stands for none.

    A shuffle without a seed counts too, and one with a seed does not.
    """
    nodes = [node for function in functions for node in function.node_def]
    found = [(n.attr["seed"].i, n.attr["seed2"].i) for n in nodes if draws_random_numbers(n.op)]
    return found + [(0, 0) for function in functions for _ in determinism.unseeded_orders(function)]
