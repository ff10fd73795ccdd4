"""What each kind of value becomes, read directly and through a DataLoader's worker."""

import collections
import pickle

import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.utils.data import DataLoader

import dsrun.torch
from dsrun.frameworks.pytorch.trainer import conversion

Dataset = tf.data.Dataset
Pair = collections.namedtuple("Pair", "left right")

FLOATS = ["bfloat16", "float16", "float32", "float64", "complex64"]
SAME = [*FLOATS, "int8", "int16", "int32", "int64", "uint8"]


def everything(x):
    values = tf.range(x, x + 4)
    sparse = tf.SparseTensor([[0, 1], [2, 0]], values[:2], [3, 2])
    return {
        "same": {name: tf.cast(values, name) for name in SAME},
        "unsigned": tuple(tf.cast(values, name) for name in ("uint16", "uint32", "uint64")),
        "pair": Pair(x, (None, values > 8)),
        "empty": tf.zeros([0, 3], tf.bfloat16),
        "large": tf.fill([300, 300], x),
        "text": (tf.constant("é\0"), tf.strings.as_string(tf.reshape(values, [2, 2]))),
        "ragged": tf.RaggedTensor.from_row_lengths(values, [1, 0, 3]),
        "deep": tf.RaggedTensor.from_nested_row_lengths(values, [[2, 0, 1], [1, 1, 2]]),
        "words": tf.strings.split(["a b", "", "c"]),
        "sparse": sparse,
        "tags": sparse.with_values(tf.constant(["p", "q"])),
    }


@pytest.mark.parametrize("workers", [None, 0, 1])
def test_every_kind_of_value(service, workers):
    sent = dsrun.torch.ServiceDataset(Dataset.range(7, 8).map(everything), service.config)
    (got,) = sent if workers is None else DataLoader(sent, batch_size=None, num_workers=workers)
    for name, tensor in got["same"].items():
        assert (tensor.dtype, tensor.tolist()) == (getattr(torch, name), [7, 8, 9, 10])
    assert [tensor.tolist() for tensor in got["unsigned"]] == [[7, 8, 9, 10]] * 3
    number, (nothing, mask) = got["pair"].left, got["pair"].right
    assert (number.shape, number.item(), nothing) == ((), 7, None)
    assert (mask.dtype, mask.tolist()) == (torch.bool, [False, False, True, True])
    assert (got["empty"].shape, got["empty"].dtype) == ((0, 3), torch.bfloat16)
    assert torch.equal(got["large"], torch.full((300, 300), 7))
    assert list(got["text"]) == ["é\0".encode(), [[b"7", b"8"], [b"9", b"10"]]]
    assert [row.tolist() for row in got["ragged"]] == [[7], [], [8, 9, 10]]
    assert [[row.tolist() for row in rows] for rows in got["deep"]] == [[[7], [8]], [], [[9, 10]]]
    assert got["words"] == [[b"a", b"b"], [], [b"c"]]
    assert got["sparse"].to_dense().tolist() == [[0, 7], [0, 0], [8, 0]]
    indices, tags, shape = got["tags"]
    assert (indices.tolist(), tags, shape) == ([[0, 2], [1, 0]], [b"p", b"q"], [3, 2])


@pytest.mark.parametrize("name", SAME)
def test_numbers_are_not_copied(name):
    values = tf.ones([6], name) + tf.zeros([], name)
    conversion.converted(values)[0] = 2
    conversion.converted(tf.RaggedTensor.from_row_lengths(values, [4, 2]))[1][0] = 3
    assert values.numpy().tolist() == [2, 1, 1, 1, 3, 1]


def test_a_uint64_keeps_its_value_or_is_refused():
    largest = tf.constant(np.array([2**64 - 1], np.uint64))
    if hasattr(torch, "uint64"):
        assert conversion.converted(largest).tolist() == [2**64 - 1]
    else:
        with pytest.raises(dsrun.PipelineError, match="does not fit int64"):
            conversion.converted(largest)


def test_many_ragged_rows_travel_as_one_tensor():
    ragged = tf.RaggedTensor.from_uniform_row_length(tf.range(6000), 2)
    rows = conversion.converted(tf.RaggedTensor.from_uniform_row_length(ragged, 1))
    packed = pickle.dumps(rows)
    assert len(packed) < 3 * 6000 * 4
    assert [row.tolist() for (row,) in pickle.loads(packed)] == ragged.to_list()
    rows[0] = "changed by a collate_fn"
    assert pickle.loads(pickle.dumps(rows))[0] == rows[0]


def test_work_in_place_does_not_change_a_cache(service):
    cached = Dataset.range(4).map(lambda _: tf.random.uniform([8])).cache()
    sent = dsrun.torch.ServiceDataset(cached, service.config)
    epochs = [sorted(tensor.add_(1).tolist() for tensor in sent) for _ in range(3)]
    assert epochs[0] == epochs[1] == epochs[2]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Dataset.range(6).window(2), "torch has no type for DatasetSpec"),
        (lambda: torch.utils.data.TensorDataset(torch.ones(2)), "not a TensorDataset"),
    ],
)
def test_what_torch_cannot_hold_is_refused_at_once(service, make, message):
    with pytest.raises(dsrun.PipelineError, match=message):
        dsrun.torch.ServiceDataset(make(), service.config)
