"""The Keras example, with two ranks."""

import csv
import json
import re

import numpy as np
import pytest
import tensorflow as tf

from tests.horovod.launching import training_job
from tests.support.jobs import ROOT

pytestmark = [pytest.mark.horovod, pytest.mark.timeout(400)]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Noise, with the red or the green channel a little brighter."""
    folder, random = tmp_path_factory.mktemp("my photos"), np.random.default_rng(0)
    for part, count in ("train", 151), ("validation", 23):
        for number in range(count):
            channel = number % 2
            image = random.integers(0, 180, (40, 30, 3), np.uint8)
            image[..., channel] += 60
            path = folder / part / ("red", "green")[channel] / f"{number}.jpg"
            tf.io.write_file(str(path), tf.io.encode_jpeg(image))
    return folder


def example(service, photos, output, *options):
    program = [ROOT / "examples/train_horovod.py", service.path, "--train", "train/*/*.jpg"]
    sizes = ["--batch-size", 8, "--image-size", 16]
    return training_job(2, *program, *sizes, "--output", output, *options, cwd=photos)


def test_the_loss_falls_and_rank_0_keeps_the_record(service, photos, tmp_path):
    output = example(service, photos, tmp_path, "--validation", "validation/*/*.jpg")
    with open(tmp_path / "history.csv") as file:
        history = list(csv.DictReader(file))
    assert len(history) == 3
    for name in "loss", "val_loss":
        assert float(history[-1][name]) < 0.8 * float(history[0][name])
    assert json.loads((tmp_path / "arguments.json").read_text())["batch_size"] == 8
    assert output.count("19/19 - ") == 3, output  # 151 files are 38 batches of 4.


@pytest.mark.slow
def test_the_benchmark(service, photos, tmp_path):
    steps = ["--warmup-steps", 3, "--benchmark-steps", 40]
    output = example(service, photos, tmp_path, "--benchmark", *steps)
    assert len(re.findall(r"[1-9]\d* images/s on 2 rank\(s\), over 40 steps", output)) == 1
