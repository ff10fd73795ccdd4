"""What some kinds of reader need of a plan."""

from __future__ import annotations

import tensorflow as tf

from dsrun.errors import PipelineError
from dsrun.frameworks.tensorflow.graph.nodes import walk
from dsrun.frameworks.tensorflow.plan.counts import may_not_end
from dsrun.frameworks.tensorflow.plan.functions import GENERATOR, Functions
from dsrun.frameworks.tensorflow.plan.operations import STOP_EARLY, argument, is_a
from dsrun.frameworks.tensorflow.plan.plan import Plan


def check_no_tail(plan: Plan, reader: str) -> None:
    if plan.has_tail:
        raise PipelineError(
            "This pipeline has a cache after a random operation or Python code, which would have "
            f"to run in the trainer, and {reader} can't do that. Move the cache before that "
            "operation, or remove it."
        )


def check_no_python(plan: Plan) -> None:
    if plan.runs_python:
        raise PipelineError(
            "dsrun.dds can't send tf.py_function, tf.numpy_function or from_generator, because its "
            "graphs must run on any tf.data service. Use dsrun.send_to_data_service, or apply the "
            "Python step to the dataset that dsrun.dds returns."
        )


def check_endless(plan: Plan, cardinality: int) -> None:
    """A length that TensorFlow doesn't know is still finite where nothing repeats for ever."""
    functions = Functions(plan.library)
    may_be_endless = cardinality == tf.data.UNKNOWN_CARDINALITY and any(
        is_a(node, "Random", "ShuffleAndRepeat", "DataService")
        or (is_a(node, "Repeat") and argument(node, 1) < 0)
        or functions.repeat_for_ever(node)
        or GENERATOR in functions.ops(node)
        for node in walk(plan.original)
    )
    if cardinality != tf.data.INFINITE_CARDINALITY and not may_be_endless:
        raise PipelineError(
            "The cross-trainer cache needs an infinite dataset, and this one is finite. "
            "End the pipeline with repeat()."
        )


def is_endless(plan: Plan, cardinality: int) -> bool:
    """Whether what the workers compute goes on for ever, as far as can be told."""
    if cardinality >= 0 or not may_not_end(plan.sent):
        return False
    is_sure = cardinality == tf.data.INFINITE_CARDINALITY and plan.is_sure_of(cardinality)
    return is_sure or not any(is_a(node, *STOP_EARLY) for node in walk(plan.sent))
