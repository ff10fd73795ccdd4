"""Pipelines that TFDS, Hugging Face and tensorflow_text build."""

import io
import os

import numpy as np
import pytest
import tensorflow as tf

import dsrun
from tests.support.data import counted, listed

pytestmark = [pytest.mark.frameworks, pytest.mark.ecosystem]

Dataset = tf.data.Dataset
LINES = [f"the {n}th line of {n % 7} lines" for n in range(200)]


@pytest.fixture
def no_warning(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if record.name == "dsrun"]


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    return tfds.dataset_builders.store_as_tfds_dataset(
        "numbers",
        "1.0.0",
        tfds.features.FeaturesDict({"number": np.int64}),
        {"train": [(n, {"number": n}) for n in range(320)]},
        data_dir=tmp_path_factory.mktemp("tfds"),
        download_config=tfds.download.DownloadConfig(num_shards=16, try_download_gcs=False),
        disable_shuffling=False,
    )


def test_tfds_evaluates_in_order_and_trains_on_the_local_number_of_batches(
    send, builder, no_warning
):
    evaluation = builder.as_dataset("train[10%:]").batch(30)
    sent = send(evaluation)
    assert len(sent) == 10
    assert listed(sent) == listed(evaluation)
    sent = send(builder.as_dataset("train", shuffle_files=True).shuffle(99).batch(64, True))
    assert len(sent) == 5
    assert sorted(np.ravel(listed(sent))) == list(range(320))


@pytest.mark.slow
def test_hugging_face_shuffles_anew_in_each_epoch(send, no_warning):
    import datasets

    def collate(rows):
        return {"x": np.array([(row["x"], os.getpid()) for row in rows])}

    rows = datasets.Dataset.from_dict({"x": list(range(2000))})
    sent = send(rows.to_tf_dataset(16, "x", shuffle=True, collate_fn=collate))
    first, second = (np.concatenate(list(sent)) for _ in range(2))
    assert sorted(first[:, 0]) == sorted(second[:, 0]) == list(range(2000))
    assert list(first[:, 0]) != list(second[:, 0])
    assert len({*first[:, 1], *second[:, 1]} - {os.getpid()}) == 2


def sentence_piece(text, folder):
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=model, vocab_size=28, minloglevel=2
    )
    return text.SentencepieceTokenizer(model.getvalue())


def bert(text, folder):
    (folder / "words").write_text("\n".join(["[UNK]", "the", "line", "##s", "##th", *"0123456789"]))
    return text.BertTokenizer(str(folder / "words"), lower_case=True)


@pytest.mark.parametrize("make", [sentence_piece, bert])
def test_tokenizers_are_divided_and_need_no_import_flag(send, tmp_path, make, no_warning):
    import tensorflow_text

    tokenizer = make(tensorflow_text, tmp_path)
    local = Dataset.from_tensor_slices(LINES).map(lambda line: tokenizer.tokenize(line))
    assert listed(send(local)) == listed(local)
    assert counted(send(local.shuffle(50))) == counted(local)
    assert "one worker" not in dsrun.explain(local) + dsrun.explain(local.shuffle(50))


@pytest.mark.parametrize("ordered", [True, False])
def test_an_operation_that_workers_cannot_load_names_the_flag(send, monkeypatch, ordered):
    import tensorflow_text

    from dsrun.frameworks.tensorflow.plan.common import operations

    monkeypatch.setattr(operations, "is_own", lambda name: True)  # As if a script had loaded it.
    local = Dataset.from_tensor_slices(LINES).map(tensorflow_text.case_fold_utf8)
    with pytest.raises(dsrun.PipelineError, match=r"operation CaseFoldUTF8.*--import MODULE"):
        listed(send(local, ordered=ordered))
