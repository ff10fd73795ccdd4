"""Shuffles that all workers run alike, and that change from epoch to epoch as they do locally.

A shuffle has two seeds. If it reshuffles, each of its passes takes the next *draw*: a new pair of
seeds that TensorFlow derives from those two. Each epoch is a new graph on the workers, so
TensorFlow's own count of draws would start again every time. `make_settable` therefore turns the
seeds of each shuffle into named constants, and `constants_for` gives their values in an epoch.

A *pass* is one reading of a dataset, and an epoch is a pass over the whole pipeline. So the shuffle
in `shuffle(n).repeat(3)` makes three passes in each epoch. A *seed generator* is the TensorFlow
resource that counts a shuffle's draws, and a DummySeedGenerator node has TensorFlow make a new one.
Dataset.random has seeds too, and counts as a shuffle here.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import secrets
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import stages
from dsrun.frameworks.tensorflow.graph.eager import drawn_seeds
from dsrun.frameworks.tensorflow.graph.nodes import Node, const, make, rewrite, signature, walk
from dsrun.frameworks.tensorflow.plan.common import operations
from dsrun.frameworks.tensorflow.plan.common.operations import Kind, argument, is_a, kind_of, stem

# The index of the first of the two seeds among the inputs of each operation that has them.
FIRST_SEED_INPUT = {"Shuffle": 2, "ShuffleAndRepeat": 2, "Random": 0}
# The attributes that make such an operation take a new draw for each pass.
_CHANGES = ("reshuffle_each_iteration", "rerandomize_each_iteration")


class Seeds(NamedTuple):
    """One shuffle's seeds. Epoch e takes draw `offset + e * stride` from them."""

    seed: int
    seed2: int
    offset: int
    stride: int

    def at(self, epoch: int) -> tuple[int, int]:
        """The pair of seeds for an epoch, as TensorFlow's seed generator would draw it.

        Draw -1 stands for the two seeds themselves.
        """
        draw = self.offset + epoch * self.stride
        if draw < 0:
            return self.seed, self.seed2
        # TensorFlow draws with the Philox algorithm (alg=1), which gives four numbers for each
        # value of its counter. Those make two draws.
        block, half = divmod(draw, 2)
        with tf.device("CPU"):
            numbers = tf.raw_ops.StatelessRandomUniformFullIntV2(
                shape=[4],
                key=tf.constant([self.seed % 2**64], tf.uint64),
                counter=tf.constant([block, self.seed2 % 2**64], tf.uint64),
                alg=1,
                dtype=tf.uint32,
            ).numpy()
        return int(numbers[2 * half]), int(numbers[2 * half + 1])


def first_seed_input(node: Node) -> int:
    """The index of the first of the two seeds among the inputs of a shuffle or Dataset.random."""
    return FIRST_SEED_INPUT[stem(node.op) or ""]


def is_seeded_op(node: Node) -> bool:
    """Whether the node takes seeds as inputs: a shuffle or Dataset.random, seeded or not."""
    return stem(node.op) in FIRST_SEED_INPUT and kind_of(node.op) is not Kind.UNKNOWN


def changes_each_time(node: Node) -> bool:
    """Whether it is a shuffle or Dataset.random that takes a new draw for each pass."""
    return is_seeded_op(node) and any(key in node.attrs and node.attrs[key].b for key in _CHANGES)


def repeated_nodes(root: Node) -> set[str]:
    """The names of the nodes that are started more than once in one pass over `root`."""
    names = set()
    for node in walk(root):
        if is_a(node, "Repeat", "ShuffleAndRepeat"):
            names |= {other.name for other in walk(node.inputs[0])}
        elif operations.has_function(node):  # A function may read a captured dataset many times.
            names |= {other.name for other in walk(*node.inputs[1:])}
        if is_a(node, "ShuffleAndRepeat"):
            names.add(node.name)
    return names


def redraws(root: Node) -> bool:
    """Whether one pass over `root` starts a shuffle again, which then draws new seeds."""
    repeated = repeated_nodes(root)
    return any(changes_each_time(node) and node.name in repeated for node in walk(root))


def racing_node(heads: list[Node], root: Node) -> Node | None:
    """A node in `heads` whose threads may take a shuffle's draws in another order on each worker.

    `heads` are the parts of the pipeline `root` that all workers must run alike. In
    `shuffle(n).repeat().prefetch(9).take(5).repeat()`, the prefetch may read ahead into passes of
    the shuffle that are then thrown away, and how far depends on timing. A parallel step that
    captures a shuffle may start several passes at once. A plain map counts, since TensorFlow may
    make it parallel. The result is None if there is no such node.
    """
    repeated = repeated_nodes(root)
    for node in walk(*heads):
        if is_a(node, "Map", "Prefetch") or "Parallel" in node.op:
            captures = any(map(changes_each_time, walk(*node.inputs[1:])))
            if captures or (node.name in repeated and redraws(node)):
                return node
    return None


def make_settable(root: Node, frozen: set[str], shared: bool) -> tuple[Node, list[Seeds]]:
    """Turns the seeds of each shuffle into named constants. Returns the graph and the seeds.

    `frozen` names the nodes whose first order a cache would have kept. A shuffle without a seed
    gets one if the workers' order must be `shared`, and is otherwise left to differ between them.
    """
    repeated = repeated_nodes(root) - frozen
    # A shuffle that is used twice, as in zip(d, d), is two nodes with one seed generator.
    users = collections.Counter(_generator(node) for node in walk(root) if is_seeded_op(node))
    seen: collections.Counter[bytes] = collections.Counter()
    found: list[Seeds] = []

    def change(node: Node) -> Node:
        """Gives a shuffle named constants for its seeds, and appends its Seeds to `found`."""
        if not is_seeded_op(node):
            return node
        first = first_seed_input(node)
        given = argument(node, first), argument(node, first + 1)
        changing, generator = changes_each_time(node), _generator(node)
        # Workers can't use the trainer's seed generator, so they make their own.
        inputs = {len(node.inputs) - 1: make("DummySeedGenerator")} if generator else {}
        if not any(given):
            if changing and not shared and node.name not in frozen:
                return node.with_inputs(inputs)
            given = _unseeded(node, changing, generator)
        if not changing:
            found.append(Seeds(*given, -1, 0))
        else:  # Uses of one shuffle, as in zip(d, d), take turns to draw.
            turn, stride = seen[generator], 0 if node.name in frozen else users[generator]
            seen[generator] += 1
            # A repeated shuffle goes on drawing by itself within the epoch. It starts from the draw
            # before its turn, which for the first use in epoch 0 is the two seeds themselves. Any
            # other shuffle is given its draw directly, and must not draw again.
            if node.name in repeated:
                name = start_names(len(found))[0]
                inputs = {at: dataclasses.replace(new, name=name) for at, new in inputs.items()}
                found.append(Seeds(*given, turn - 1, stride))
            else:
                found.append(Seeds(*given, turn, stride))
                node = _fixed(node)
        for index, name in enumerate(node_names(len(found) - 1), start=first):
            inputs[index] = const(0, name=name)
        return node.with_inputs(inputs)

    return rewrite(root, change), found


def _generator(node: Node) -> bytes:
    """The serialized handle of the node's seed generator in the trainer, or b"" if it has none."""
    last = node.inputs[-1]
    is_handle = last.op == "Const" and last.attrs["dtype"].type == tf.resource
    return last.attrs["value"].SerializeToString() if is_handle else b""


def _unseeded(node: Node, changing: bool, generator: bytes) -> tuple[int, int]:
    """Picks the seeds for a shuffle that the user gave none.

    They are random, and never (0, 0), unless the shuffle has already picked an order to keep.
    """
    if changing or not generator or not is_a(node, "Shuffle"):
        return secrets.randbits(62) + 1, secrets.randbits(62)
    # shuffle(reshuffle_each_iteration=False) picked its one order when it was made. A take() and a
    # skip() of it must stay disjoint, wherever each of them runs. So its seeds are read from its
    # seed generator, by way of the same shuffle on a dataset of one element.
    return drawn_seeds(node.on(stages.counting(1), [stages.INDEX]))


def constants_for(epoch: int, all_seeds: Sequence[Sequence[int]]) -> dict[str, int]:
    """The values of the seed constants in an epoch, by their names.

    `all_seeds` has the fields of each shuffle's Seeds, in the order that `make_settable` gave.
    """
    return {
        name: value
        for index, fields in enumerate(all_seeds)
        for name, value in zip(node_names(index), Seeds(*fields).at(epoch))
    }


def generators(original: Node, settable: Node) -> list[bytes]:
    """For each shuffle that `make_settable` has numbered, its seed generator's handle, or b"".

    `settable` is the graph which that returned. Only the `original` still has the handles.
    """
    numbers = {node.name: number_of(node) for node in walk(settable)}
    shuffles = filter(is_seeded_op, walk(original))
    found = {numbers.get(node.name): _generator(node) for node in shuffles}
    return [found.get(n, b"") for n in sorted(n for n in numbers.values() if n is not None)]


def number_of(node: Node) -> int | None:
    """A shuffle's index in the list that `make_settable` has returned. None for any other node."""
    name = node.inputs[first_seed_input(node)].name if is_seeded_op(node) else ""
    return int(name.rpartition("_")[2]) if name.startswith("dsrun_seed_") else None


def node_names(index: int) -> tuple[str, str]:
    """The names of the constants that hold the two seeds of the shuffle with this number."""
    return f"dsrun_seed_{index}", f"dsrun_seed2_{index}"


def start_names(index: int) -> tuple[str, str]:
    """The names of a repeated shuffle's seed generator node, and of its count of earlier draws.

    The trainer may replace both, so that an epoch goes on drawing where the last one stopped.
    """
    return f"dsrun_generator_{index}", f"dsrun_draws_{index}"


def in_pass(root: Node, number: Node) -> Node:
    """A repeat's input `root`, with its shuffles fixed to the draws of the pass with this `number`.

    That is right only if one pass starts each of the shuffles once.
    """
    return rewrite(root, lambda node: drawn(node, number) if changes_each_time(node) else node)


def drawn(node: Node, draw: Node) -> Node:
    """The shuffle, fixed to the seeds of the draw whose number the node `draw` computes.

    It builds the arithmetic of Seeds.at into the graph, so draw -1 is the shuffle's own seeds.
    """
    first = first_seed_input(node)
    given = node.inputs[first : first + 2]
    # A repeated shuffle may have made draws in earlier epochs, and this one comes after those.
    if (index := number_of(node)) is not None and node.inputs[-1].name == start_names(index)[0]:
        draw = stages.computed("AddV2", draw, _first_draw(index))
        node = node.with_inputs({len(node.inputs) - 1: make("DummySeedGenerator")})

    def vector(*numbers: Node) -> Node:
        packed = make("Pack", *numbers, N=len(numbers), T=tf.int64)
        return make("Bitcast", packed, T=tf.int64, type=tf.uint64)

    counter = vector(stages.computed("FloorDiv", draw, 2), given[1])
    numbers = make(
        "StatelessRandomUniformFullIntV2",
        *(const([4], tf.int32), vector(given[0]), counter, const(1, tf.int32)),
        dtype=tf.uint32,
        Tshape=tf.int32,
    )
    numbers = make("Cast", numbers, SrcT=tf.uint32, DstT=tf.int64)
    half = stages.computed("Mul", stages.computed("FloorMod", draw, 2), 2)
    is_given, inputs = stages.computed("Less", draw, 0), {}
    for index, seed in enumerate(given):
        number = stages.row_of(numbers, tf.int64, stages.computed("AddV2", half, index))
        inputs[first + index] = stages.computed("SelectV2", is_given, seed, number)
    return _fixed(node.with_inputs(inputs))


def _fixed(node: Node) -> Node:
    """The shuffle without reshuffling, so that it uses its seeds as they are."""
    return node.with_attrs(**{key: False for key in _CHANGES if key in node.attrs})


def shuffled_once(source: Node, size: int) -> Node:
    """Shuffles `source` into an order that is the same in every pass, on every worker."""
    shuffle = make("ShuffleDataset", source, const(size), const(1), const(1))
    return shuffle.with_attrs(reshuffle_each_iteration=False, **signature(source.specs))


@functools.cache  # A graph can have only one node of a name.
def _first_draw(index: int) -> Node:
    """The named constant for how many draws the shuffle with this index made in earlier epochs."""
    return const(0, name=start_names(index)[1])
