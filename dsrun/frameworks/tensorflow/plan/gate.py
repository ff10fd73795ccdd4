"""The stages through which a planned graph talks to the coordinator."""

from __future__ import annotations

import dataclasses

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import stages
from dsrun.frameworks.tensorflow.graph.nodes import Function, Node, const, make, signature
from dsrun.frameworks.tensorflow.plan.operations import argument, drop_remainder_index
from dsrun.frameworks.tensorflow.runner import callbacks

EPOCH = const(b"", tf.string, name=callbacks.TASK_NODE)  # Set for each epoch and part.
_EPOCH = [(EPOCH, tf.string)]


def gated(head: Node, number: int, unit: int, dealt: int, total: int, largest: int) -> Node:
    """The elements of `head` that this worker owns. GateSizes explains the sizes."""

    def next_mask(call: Node, epoch: Node, sizes: Node) -> list[Node]:
        arguments = [(call, tf.int64), (epoch, tf.string), (sizes, tf.int64)]
        answer = stages.callback(callbacks.MASK, arguments, [tf.bool, tf.bool])
        return [answer[0], answer[1]]

    masks = stages.mapped(
        stages.counting(stages.ENDLESS),
        [stages.FLAG, tf.TensorSpec([None], tf.bool)],
        next_mask,
        [*_EPOCH, (const([number, unit, dealt, total, largest]), tf.int64)],
    )
    owned = make("UnbatchDataset", stages.while_first(masks), **signature([stages.FLAG]))
    return stages.where_first(stages.zipped(owned, head))


def in_passes(dataset: Node, times: int) -> Node:
    """Repeat a gated dataset. TensorFlow's repeat would stop at a pass where others took all."""
    passes = stages.taken_while(
        stages.counting(stages.ENDLESS if times < 0 else times),
        lambda _, epoch: [stages.callback(callbacks.IS_OPEN, [(epoch, tf.string)], [tf.bool])],
        _EPOCH,
    )
    return stages.once_for_each(passes, dataset)


def _keep(epoch: Node, size: Node, keep: Node) -> Node:
    arguments = [(epoch, tf.string), (size, tf.int64), (keep, tf.bool)]
    return stages.callback(callbacks.KEEP_BATCH, arguments, [tf.bool])


def reporting_remainder(batch: Node) -> Node:
    """The same batches, with a report of what drop_remainder drops."""
    index = drop_remainder_index(batch)
    if index is None:
        return batch

    def is_full(first: Node, *rest: Node) -> list[Node]:
        shape = make("Shape", first, T=batch.specs[0].dtype, out_type=tf.int64)
        types = {"Tparams": tf.int64, "Tindices": tf.int64, "Taxis": tf.int64}
        size = make("GatherV2", shape, const(0), const(0), **types)
        return [_keep(rest[-1], size, make("Equal", size, const(argument(batch, 1)), T=tf.int64))]

    return stages.filtered(batch.with_inputs({index: const(False, tf.bool)}), is_full, _EPOCH)


def reporting_windows(buckets: Node) -> Node:
    """A group_by_window that reports what its batches leave out."""
    types = [tf.as_dtype(t) for t in buckets.attrs["Treduce_func_other_arguments"].list.type]
    passed = [tf.int64, tf.variant, *types]
    # Without a fixed batch size, only a window that makes no batch at all is known to be dropped.
    shape = buckets.specs[0].shape
    rows = (shape.rank and shape[0]) or 1 << 30

    def reduce(*arguments: Node) -> list[Node]:
        function = buckets.attrs["reduce_func"]
        batches = make(
            "StatefulPartitionedCall", *arguments[:-1], f=function, Tin=passed, Tout=[tf.variant]
        )
        made = make("Mul", make("DatasetCardinality", batches), const(rows), T=tf.int64)
        lost = make("Sub", make("DatasetCardinality", arguments[1]), made, T=tf.int64)
        report = _keep(arguments[-1], lost, make("LessEqual", lost, const(0), T=tf.int64))
        return [dataclasses.replace(make("Identity", batches, T=tf.variant), controls=(report,))]

    end = 1 + len(buckets.attrs["Tkey_func_other_arguments"].list.type) + len(types)
    inputs = (*buckets.inputs[:end], EPOCH, *buckets.inputs[end:])
    return Node(buckets.op, inputs, buckets.attrs, name=buckets.name).with_attrs(
        reduce_func=Function([*passed, tf.string], [tf.variant], reduce),
        Treduce_func_other_arguments=[*types, tf.string],
    )
