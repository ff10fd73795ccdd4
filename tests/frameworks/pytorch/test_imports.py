"""TensorFlow beside torch's GPUs and its triton."""

import os
import runpy
import signal
import sys

import pytest
import tensorflow as tf

import dsrun.torch
from tests.support.jobs import ROOT, finished, succeeded

TRITON = ROOT / ".venv-triton"

TRAIN = """
import sys, torch, tensorflow as tf
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for batch in dsrun.torch.ServiceDataset(tf.data.Dataset.range(8).batch(2), sys.argv[1]):
    model(batch.float()[:, None]).sum().backward()
    optimizer.step()
import triton
print("trained beside", triton.__file__)
"""


def test_the_import_hides_gpus_from_tensorflow_alone(monkeypatch):
    """Without a GPU, all that can be seen is the request."""
    asked, environ = [], dict(os.environ)
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda *given: asked.append(given))
    runpy.run_path(dsrun.torch.__file__)
    assert asked == [([], "GPU")]
    assert os.environ == environ


def test_gpus_that_tensorflow_already_has_draw_a_warning(monkeypatch, caplog):
    def too_late(*_):
        raise RuntimeError("Visible devices cannot be modified after being initialized")

    monkeypatch.setattr(tf.config, "set_visible_devices", too_late)
    runpy.run_path(dsrun.torch.__file__)
    assert "Import dsrun.torch before" in caplog.text


@pytest.fixture
def with_triton():
    assert (TRITON / "triton").is_dir(), "`make test-triton` installs triton."
    return {**os.environ, "PYTHONPATH": str(TRITON)}


@pytest.mark.triton
def test_without_dsrun_triton_aborts_after_tensorflow(with_triton, tmp_path):
    argv = [sys.executable, "-c", "import tensorflow, triton"]
    status, output = finished(argv, env=with_triton, cwd=tmp_path)
    assert status == -signal.SIGABRT, output


@pytest.mark.triton
@pytest.mark.parametrize("imports", ["dsrun.torch", "tensorflow, dsrun.torch"])
def test_training_beside_triton(service, with_triton, imports):
    argv = [sys.executable, "-c", f"import {imports}{TRAIN}", service.path]
    assert f"trained beside {TRITON}" in succeeded(argv, env=with_triton)
