"""Faults of dsrun's own parts reach the trainer as errors, and never as the end of an epoch."""

import itertools
import types

import numpy as np
import pytest
import tensorflow as tf

import dsrun.dds
from dsrun.frameworks.tensorflow.graph import nodes, stages
from dsrun.frameworks.tensorflow.graph.transfer import StockTransfer
from dsrun.frameworks.tensorflow.plan.unordered import worker_stages
from dsrun.frameworks.tensorflow.runner.unordered import callbacks, gates, tasks
from dsrun.net.messages.data import StartTask, Tracing
from dsrun.net.messages.workers import Begun, ClaimSplit, Deal, FailTask
from tests.support.data import listed


def test_an_element_that_can_not_be_decoded_is_an_error(service, monkeypatch):
    def broken(self, element):
        raise ValueError("not a tensor")

    address = service.config.dispatcher_addresses[0]
    job = dsrun.dds.register_dataset(tf.data.Dataset.range(5), address)
    monkeypatch.setattr(StockTransfer, "arrays_of", broken)
    with pytest.raises(tf.errors.OpError, match="not a tensor"):
        listed(dsrun.dds.distribute_from_dataset_id(address, *job))


def test_an_error_reply_fails_its_own_task_even_under_ignore_errors():
    failed, splits = [], ((first, first + 100) for first in itertools.count(2, 100))

    def call(request):
        if isinstance(request, FailTask):
            return failed.append((request.task, request.reason))
        if not isinstance(request, ClaimSplit):
            return Deal(own=[0], slots=1, dealt=2, seed=0)
        if request.task == "bad":
            raise dsrun.DsrunError("the coordinator's own fault")
        return next(splits)

    answers = callbacks.Callbacks(types.SimpleNamespace(call=call))
    gated = worker_stages.gated(stages.counting(4), 0, [1, 2, -1, 0], has_labels=False)
    tolerant = nodes.make("IgnoreErrorsDataset", gated, **nodes.signature(gated.specs))
    graph = nodes.emit(tolerant, {}).SerializeToString()

    def read(name, seen):
        start = StartTask(name, [tf.int64.as_datatype_enum], "", None, "", [], {}, Tracing())
        task = tasks._Task(start, graph, answers.begin(name, start.tracing, Begun()), 0, False)
        while batch := task.next(1, "")[0]:
            seen.append(int(np.asarray(batch.arrays[0])))
        return seen

    with pytest.raises(gates.GateError, match="own fault"):
        read("bad", seen := [])
    assert (seen, failed) == ([0, 1], [("bad", "the coordinator's own fault")])
    assert read("good", []) == [0, 1, 2, 3]


def test_a_missing_url_is_named_before_training(service):
    lines = tf.data.TextLineDataset(["ram://nowhere/a.txt"])
    with pytest.raises(dsrun.PipelineError, match=r"ram://nowhere/a.txt can't be read by worker"):
        dsrun.send_to_data_service(lines, service.config)
