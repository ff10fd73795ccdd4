"""Each private name of a framework either works, or says that it does not."""

import importlib.util

import pytest
import tensorflow as tf
import torch.utils.data

import dsrun
from dsrun.frameworks.pytorch import private as torch_names
from dsrun.frameworks.tensorflow import private as tf_names
from dsrun.net.tensorflow_rpc import ClosedError, StockWorkerClient


@pytest.mark.parametrize(
    ("names", "owner", "moved"),
    [
        (tf_names, "tensorflow.python.ops.script_ops", "EagerFunc"),
        (torch_names, "torch.utils.data._utils.worker", "_worker_info"),
        (torch_names, "torch.utils.data._utils.worker", "_generate_state"),
        (torch_names, "torch.utils.data.dataloader", "_BaseDataLoaderIter"),
        (torch_names, "torch.utils.data._utils.pin_memory", "pin_memory"),
    ],
)
def test_a_name_that_has_moved_is_named(monkeypatch, names, owner, moved):
    monkeypatch.delattr(importlib.import_module(owner), moved)
    spec = importlib.util.spec_from_file_location("again", names.__file__)
    with pytest.raises(dsrun.DsrunError, match=f"does not work with .*{moved}"):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def test_torchs_worker_info_follows_ours():
    torch_names.set_worker(0, 1, 7, "dataset")
    info = torch.utils.data.get_worker_info()
    assert torch_names.replace_worker_info(None) is info
    assert (info.id, info.num_workers, info.seed, info.dataset) == (0, 1, 7, "dataset")
    assert torch.utils.data.get_worker_info() is None


def test_tensorflow_shows_a_datasets_stages_and_their_tensors():
    rows, more = tf.data.Dataset.from_tensor_slices([1, 2]), tf.data.Dataset.from_tensors(3)
    joined = rows.concatenate(more).apply(lambda same: same)  # Which makes it its own input.
    last = joined.map(abs).map(abs, 2).prefetch(1).with_options(tf.data.Options())
    stages = list(tf_names.stages_of(last))
    held = [tensor.numpy().tolist() for s in stages for tensor in tf_names.embedded_tensors(s)]
    assert (len(stages), sorted(held, key=str)) == (7, [3, [1, 2]])
    assert tf_names.before_one_to_one_stages(last) is joined


def test_grpc_tells_whether_a_channel_is_connected(service):
    client = StockWorkerClient(service.status()["workers"][0]["address"])
    assert (client.is_connected(), client.answers(10), client.is_connected()) == (False, True, True)
    client.close()
    with pytest.raises(ClosedError):
        client.element(0)
