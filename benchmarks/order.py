"""What order costs, and whether pipelines that depend on it keep four workers busy."""

from __future__ import annotations

import functools
import io
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

import dsrun
from benchmarks import peers, photos, timing
from benchmarks.results import Result, in_turns

_WORKERS = 4
_WAIT_S = 0.02
_ROWS = 20_000
_EVALUATED = 4096
_ROOT = Path(__file__).parents[1]


def _evaluation(rounds: int) -> Result:
    def images_per_s(sent: tf.data.Dataset, expected: list[bytes] | None) -> float:
        start, paths = time.perf_counter(), []
        for element in sent:
            paths += list(element[0].numpy())
        elapsed_s = time.perf_counter() - start
        photos.check(element)
        np.testing.assert_equal(paths if expected else len(paths), expected or _EVALUATED)
        return _EVALUATED / elapsed_s

    with tempfile.TemporaryDirectory() as folder, peers.service() as config:
        photos.write(Path(folder))
        local = photos.batches(Path(folder)).take(_EVALUATED // photos.BATCH)
        expected = [path for paths, _ in local for path in paths.numpy()]
        sides = {}
        for name, ordered in ("ordered", None), ("unordered", False):
            sent = dsrun.send_to_data_service(local, config, ordered=ordered)
            sides[name] = functools.partial(images_per_s, sent, expected * (ordered is None))
            sides[name]()
        rates = in_turns(sides, rounds)
    name = "JPEG evaluation, ordered"
    return Result(name, "images/s", rates["ordered"], "unordered", rates["unordered"], at_least=0.9)


def _sleep(value: Any) -> Any:
    time.sleep(_WAIT_S)
    return value


def _waited(value: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(tf.numpy_function(_sleep, [value], value.dtype), value.shape)


def _texts() -> tf.data.Dataset:
    return tf.data.Dataset.from_tensor_slices([f"{n % 7} a b {n % 5}" for n in range(_ROWS)])


def _hugging_face() -> tf.data.Dataset:
    import datasets

    def collate(rows: list[dict[str, int]]) -> dict[str, np.ndarray]:
        return _sleep({"x": np.array([row["x"] for row in rows])})

    rows = datasets.Dataset.from_dict({"x": list(range(_ROWS))})
    return rows.to_tf_dataset(4, "x", shuffle=True, collate_fn=collate)


def _tokenised(tokenizer: Any) -> tf.data.Dataset:
    return _texts().map(lambda text: tf.reduce_sum(tokenizer.tokenize(_waited(text))))


def _sentence_piece() -> tf.data.Dataset:
    import sentencepiece
    import tensorflow_text

    model, lines = io.BytesIO(), _texts().take(35).as_numpy_iterator()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, vocab_size=14, minloglevel=2
    )
    return _tokenised(tensorflow_text.SentencepieceTokenizer(model.getvalue()))


def _bert() -> tf.data.Dataset:
    import tensorflow_text

    words = tf.lookup.KeyValueTensorInitializer([*"ab0123456"], np.arange(9))
    return _tokenised(tensorflow_text.BertTokenizer(tf.lookup.StaticVocabularyTable(words, 1)))


def _chunks() -> tf.data.Dataset:
    words = _texts().map(lambda text: tf.strings.split(_waited(text)))
    return words.unbatch().batch(3, drop_remainder=True).batch(2)


_PIPELINES: dict[str, Callable[[], tf.data.Dataset]] = {
    "batch, ignore_errors": lambda: _texts().map(_waited).batch(2).ignore_errors(),
    "tokenise, unbatch, batch, batch": _chunks,
    "filter, take": lambda: (
        _texts().filter(lambda text: _waited(text) != "0 a b 0").take(_ROWS // 2)
    ),
    "Hugging Face's shuffle": _hugging_face,
    "SentencePiece": _sentence_piece,
    "BERT's tokenizer": _bert,
}


def _checker(local: tf.data.Dataset, is_shuffled: bool) -> Callable[[Any], None]:
    """The first elements must be the local ones, or distinct where they are shuffled."""
    expected, seen = list(local.take(timing.CHECKED)), []

    def check(element: tf.Tensor) -> None:
        if is_shuffled:
            np.testing.assert_equal(np.isin(element, seen), False)
        elif len(seen) < len(expected):
            np.testing.assert_array_equal(element, expected[len(seen)])
        seen.append(element.numpy())

    return check


def _busy(name: str, config: dsrun.TfDataServiceConfig, rounds: int) -> Result:
    local = _PIPELINES[name]()

    def rate(dataset: tf.data.Dataset) -> float:
        return timing.rate(dataset, _checker(local, _PIPELINES[name] is _hugging_face)).per_s

    sent = dsrun.send_to_data_service(local, config)
    rates = in_turns({"dsrun": lambda: rate(sent), "local": lambda: rate(local)}, rounds)
    name = f"{name}, {_WORKERS} workers"
    return Result(name, "elements/s", rates["dsrun"], "local", rates["local"], at_least=3.5)


def measure(rounds: int) -> Iterator[Result]:
    yield _evaluation(rounds)
    libraries = [*map(str, _ROOT.glob(".venv-frameworks/lib/*/site-packages"))]
    with (
        mock.patch.object(sys, "path", sys.path + libraries),
        mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(libraries)),
        peers.service(_WORKERS) as config,
    ):
        for name in _PIPELINES:
            yield _busy(name, config, rounds)
