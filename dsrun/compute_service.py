"""Stands in for `horovod.tensorflow.data.compute_service`: change only the import.

Importing this module adds the method `tf.data.Dataset.send_to_data_service`.
"""

from __future__ import annotations

from dsrun.agent.rank_main import run_joiner
from dsrun.agent.training_side import tf_data_service
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.frameworks.tensorflow.trainer.send import add_dataset_method, send_to_data_service

__all__ = ["TfDataServiceConfig", "compute_worker_fn", "send_to_data_service", "tf_data_service"]

add_dataset_method()


def compute_worker_fn(compute_config: TfDataServiceConfig) -> None:
    """Run one more worker for a service, until that service stops."""
    run_joiner(compute_config)
