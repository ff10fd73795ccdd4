"""TensorFlow's cardinality is passed on only where it is more than a guess."""

import pytest
import tensorflow as tf

from tests.support.data import counted

Dataset = tf.data.Dataset


def endless(first):
    return Dataset.range(first, first + 5).repeat()


GUESSED = {
    "sample": lambda: Dataset.sample_from_datasets([Dataset.range(5), endless(5)], None, 1, True),
    "choose": lambda: Dataset.choose_from_datasets([endless(0), endless(5)], Dataset.range(2)),
    "empty repeat": lambda: Dataset.range(5).filter(lambda x: x < 0).repeat().take(3),
    "empty repeat in the trainer": lambda: (
        Dataset.range(5).filter(lambda _: tf.random.uniform([]) < 0).cache().repeat().take(3)
    ),
}


@pytest.mark.parametrize("case", GUESSED)
def test_a_wrong_cardinality_is_not_claimed(send, case):
    sent = send(GUESSED[case]())
    assert sent.cardinality() == tf.data.UNKNOWN_CARDINALITY
    assert counted(sent) == counted(GUESSED[case]())


def test_a_mix_of_endless_streams_is_endless(send):
    sent = send(Dataset.sample_from_datasets([endless(0), endless(5)]))
    assert sent.cardinality() == tf.data.INFINITE_CARDINALITY
