"""The method that Horovod's helper adds to every dataset."""

import tensorflow as tf

from dsrun.frameworks.tensorflow.trainer.send import send_to_data_service


def add_dataset_method() -> None:
    tf.data.Dataset.send_to_data_service = send_to_data_service
