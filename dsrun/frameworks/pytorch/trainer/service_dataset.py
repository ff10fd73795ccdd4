"""ServiceDataset, which runs a tf.data pipeline on the service and yields torch's tensors.

Only the process that made it reads from the service. A copy in one of a DataLoader's workers gets
the elements from that process, through a *relay*, a thread there that serves them over a local
socket.

TensorFlow is imported only where a dataset is made: DataLoader workers that were spawned import
this module too, and have no use for it.
"""

from __future__ import annotations

import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any

import torch.utils.data
from torch.multiprocessing import reductions

from dsrun.client import ranks
from dsrun.client.streams import state
from dsrun.errors import ConfigError
from dsrun.frameworks.imports import when_imported
from dsrun.frameworks.pytorch import private
from dsrun.frameworks.pytorch.trainer import callers, element_relay
from dsrun.frameworks.triton import load_triton

if TYPE_CHECKING:
    import tensorflow as tf

    from dsrun.config.service_config import TfDataServiceConfig

log = logging.getLogger("dsrun")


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
        ordered: bool | None = None,
    ) -> None:
        from dsrun.frameworks.pytorch.trainer import conversion
        from dsrun.frameworks.tensorflow.trainer.send import send_to_data_service

        conversion.check_convertible(dataset)
        if round_robin is None:
            round_robin = (reuse_dataset or job_name is not None) and trainer_id is None
        send = functools.partial(
            send_to_data_service,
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
            ordered=ordered,
        )
        self._sent: _SentPipeline | None = _SentPipeline(send, rank, size)
        self._length = self._sent.length()
        # Whether the service divides one stream among several ranks.
        self._is_shared = size != 1 and (reuse_dataset or job_name is not None) and not trainer_id
        self._pid = os.getpid()
        self._relay: element_relay.Relay | None = element_relay.Relay(self._sent.elements)
        self._address = self._relay.address

    # dsrun refuses to pickle an object with this attribute for the service, and gives it as the
    # reason.
    _stays_in_the_trainer = "It holds a ServiceDataset, which is read from the service already."

    def __iter__(self) -> Iterator[Any]:
        """Begins an epoch. Among a DataLoader's workers, only the first gets any elements."""
        if self._is_in_its_process():
            # A copy that was made in this same process has no relay of its own, and reads from the
            # original's.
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
        if self._sent and self._is_in_its_process():
            self._length = self._sent.length()
        if self._length < 0:
            raise TypeError(
                "This ServiceDataset has no len(): the pipeline is infinite, or this rank's number "
                "of elements is known only at the end of an epoch."
            )
        return self._length

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Where this rank stands, as JSON values. A stream that can't be resumed here warns.

        Args:
            consumed: The state after the epoch's first so many elements, those before a resume
                included. It is needed where DataLoader workers read ahead.
        """
        if not (self._sent and self._is_in_its_process()):  # StatefulDataLoader asks its workers.
            return state.stand_in("a DataLoader worker has none. Use num_workers=0.")
        return self._sent.state(consumed)

    def load_state_dict(self, saved: Any) -> None:
        """Make the next iteration go on from this rank's state, or from a list of all ranks'."""
        if self._sent and self._is_in_its_process():
            self._sent.load(saved)
        elif state.why_missing(saved):
            log.warning("The data starts afresh. No state was saved: %s", state.why_missing(saved))
        else:
            raise ConfigError("Load a ServiceDataset's state in the process that made it.")

    def __bool__(self) -> bool:
        return True  # Or `if dataset:` would ask for a length.

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_relay": None, "_sent": None}

    def _is_in_its_process(self) -> bool:
        return os.getpid() == self._pid


class _SentPipeline:
    """The pipeline on the service, which `send` sends there and returns as a tf.data.Dataset.

    It is sent again if the rank or the size changes, as when the program initializes
    torch.distributed after it has made the dataset. A state that was loaded before then is
    loaded again.
    """

    def __init__(self, send: Callable[[], Any], rank: int | None, size: int | None) -> None:
        self._send, self._rank, self._size = send, rank, size
        self._place, self._dataset = ranks.resolve(rank, size), send()
        self._loaded: Any = None  # The state that the next epoch goes on from.

    def length(self) -> int:
        return int(self._current().cardinality())

    def elements(self) -> Iterator[Any]:
        """One epoch's elements as tensors.

        In a relay's thread they go to a DataLoader's worker, which reads ahead of the training
        loop. The stream is told so, and then warns if its state is saved without `consumed`, since
        that state would count elements which the loop has not seen.
        """
        from dsrun.frameworks.pytorch.trainer import conversion

        is_relayed = threading.current_thread().name == element_relay.THREAD_NAME
        dataset, self._loaded = self._current(), None
        return conversion.elements(dataset, is_read_ahead=is_relayed)

    def state(self, consumed: int | None) -> dict[str, Any]:
        from dsrun.frameworks.tensorflow.trainer.resuming.sent_dataset import state_if_any

        return state_if_any(self._current().feed, consumed)

    def load(self, saved: Any) -> None:
        self._loaded = None
        self._current().load_state_dict(saved)
        self._loaded = saved

    def _current(self) -> Any:
        """The dataset on the service, which is sent anew if the rank or the size has changed."""
        # With None, `is_size_known` ignores the user's argument, and tells whether a framework or
        # the launcher gives the number of ranks at present. If neither does, the place stays.
        place = ranks.resolve(self._rank, self._size) if ranks.is_size_known(None) else self._place
        if (place.rank, place.size) != (self._place.rank, self._place.size):
            dataset = self._send()
            if self._loaded is not None:
                dataset.load_state_dict(self._loaded)
            self._place, self._dataset = place, dataset
        return self._dataset


def _check_prepared(accelerator: Any, obj: Any) -> None:
    """Raises if accelerate would divide a ServiceDataset, or a loader of one, wrongly."""
    dataset = obj.dataset if isinstance(obj, torch.utils.data.DataLoader) else obj
    if isinstance(dataset, ServiceDataset):
        callers.refuse_dividing(accelerator, dataset._is_shared)


def _let_sparse_tensors_leave_the_worker() -> None:
    """Teaches torch 2.1 to send a sparse tensor from a worker to the main process.

    Without this, that release drops the element.
    """

    def reduce(tensor: torch.Tensor) -> Any:
        if not tensor.is_sparse:
            return reductions.reduce_tensor(tensor)
        return torch.sparse_coo_tensor, (*private.sparse_parts(tensor), tensor.shape)

    if not hasattr(reductions, "reduce_sparse_tensor"):
        ForkingPickler.register(torch.Tensor, reduce)


callers.watch_accelerate(_check_prepared)


def guard_tensorflow() -> None:
    """Keeps TensorFlow, whenever it is imported, from taking the GPUs' memory or breaking triton.

    triton, torch's GPU compiler, contains LLVM, as TensorFlow does. If it is loaded second, it
    binds to TensorFlow's copy, which aborts the process. So it is loaded here.

    TensorFlow is not imported for this: DataLoader has no use for it, and it takes seconds.
    """
    load_triton()
    when_imported("tensorflow", _hide_gpus)


def _hide_gpus() -> None:
    import tensorflow as tf

    try:
        tf.config.set_visible_devices([], "GPU")
    except RuntimeError:
        log.warning(
            "TensorFlow is already using the GPUs, and may hold most of their memory. "
            "Import dsrun.torch before the first TensorFlow operation or dataset."
        )
