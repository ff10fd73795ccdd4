"""A tf.data pipeline on the service, as a torch dataset.

TensorFlow is imported only where a dataset is made: DataLoader workers that were spawned import
this module too, and have no use for it.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any

import torch.utils.data
from torch.multiprocessing import reductions

from dsrun.errors import ConfigError
from dsrun.frameworks.pytorch import element_relay, private

if TYPE_CHECKING:
    import tensorflow as tf

    from dsrun.config.service_config import TfDataServiceConfig


class ServiceDataset(torch.utils.data.IterableDataset):
    """Runs `dataset` on the service's workers, and yields its elements as torch tensors.

    The arguments are those of `dsrun.send_to_data_service`, with the defaults that DDP needs: the
    ranks share one stream, and take the same number of elements from it. `round_robin` is on by
    default wherever it applies, which is to a shared stream without a `trainer_id`.

    Each iteration is one epoch. `len()` raises TypeError where this rank's count is not certain.
    """

    def __init__(
        self,
        dataset: tf.data.Dataset,
        compute_config: TfDataServiceConfig | str | os.PathLike[str] | None = None,
        rank: int | None = None,
        size: int | None = None,
        processing_mode: str | tf.data.experimental.service.ShardingPolicy = "distributed_epoch",
        reuse_dataset: bool = True,
        round_robin: bool | None = None,
        *,
        job_name: str | None = None,
        trainer_id: str | None = None,
        compression: str | None = "auto",
        optimize: bool = True,
    ) -> None:
        from dsrun.frameworks.pytorch import conversion
        from dsrun.frameworks.tensorflow.trainer.send import send_to_data_service

        conversion.check_convertible(dataset)
        if round_robin is None:
            round_robin = (reuse_dataset or job_name is not None) and trainer_id is None
        sent = send_to_data_service(
            dataset,
            compute_config,
            rank,
            size,
            processing_mode,
            reuse_dataset,
            round_robin,
            job_name=job_name,
            trainer_id=trainer_id,
            compression=compression,
            optimize=optimize,
        )
        self._length = int(sent.cardinality())
        self._pid = os.getpid()
        self._relay: element_relay.Relay | None = element_relay.Relay(
            functools.partial(conversion.elements, sent)
        )
        self._address = self._relay.address

    def __iter__(self) -> Iterator[Any]:
        if os.getpid() == self._pid:
            return self._relay.open_epoch() if self._relay else element_relay.read(self._address)
        worker = torch.utils.data.get_worker_info()
        if worker is None:
            raise ConfigError(
                "This ServiceDataset was made in another process, and belongs to that rank. "
                "Make one in each rank's own process."
            )
        _let_sparse_tensors_leave_the_worker()
        # With one reader, the rank's order and its number of batches are as without workers.
        return element_relay.read(self._address) if worker.id == 0 else iter(())

    def __len__(self) -> int:
        if self._length < 0:
            raise TypeError(
                "This ServiceDataset has no len(): the pipeline is infinite, or this rank's number "
                "of elements is known only at the end of an epoch."
            )
        return self._length

    def __bool__(self) -> bool:
        return True  # Or `if dataset:` would ask for a length.

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_relay": None}


def _let_sparse_tensors_leave_the_worker() -> None:
    """torch 2.1 can't send one to the main process, and drops the element that holds it."""

    def reduce(tensor: torch.Tensor) -> Any:
        if not tensor.is_sparse:
            return reductions.reduce_tensor(tensor)
        return torch.sparse_coo_tensor, (*private.sparse_parts(tensor), tensor.shape)

    if not hasattr(reductions, "reduce_sparse_tensor"):
        ForkingPickler.register(torch.Tensor, reduce)
