"""The kinds of fork server: what each imports before it forks, and in which environment.

A *fork server* imports a framework once, and then forks the service's servers and *runners*, which
are the processes that run the user's code. An *agent* is the process that supervises one rank's
servers. Frameworks are named here as text, so that nothing but their own fork servers imports them.
"""

from __future__ import annotations

import dataclasses
import importlib.util
from collections.abc import Mapping

from dsrun.config.placement import without_launcher_variables

# An import does not count against the user's --timeout, since it takes minutes on some file
# systems. This limit applies instead.
LONGEST_IMPORT_S = 600.0

# With it, hash() and the order of a set of strings are the same in the trainer and in all runners.
HASH_SEED = "0"
# A loader's runners take on the trainer's environment. This variable lists those of the service's
# variables that they keep even though the trainer lacks them.
KEEP_VARIABLE = "DSRUN_KEEP_VARIABLES"

_LOADER_DEFAULTS = {
    # Otherwise each batch's memory goes back to the kernel, and is faulted in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
# Sums come out differently with another number of threads, and thread pools don't survive a fork.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


@dataclasses.dataclass(frozen=True)
class Template:
    """One kind of fork server: the `modules` that it imports, and their `title` for messages."""

    title: str
    modules: tuple[str, ...]
    is_for_loaders: bool = False  # Its children run Python datasets, and not tf.data pipelines.

    def environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        """The environment for this template's processes, given their agent's."""
        if self.is_for_loaders:
            return {**_LOADER_DEFAULTS, **environ, **_ONE_THREAD}
        return dict(environ)


PLAIN, TENSORFLOW, SHARDS, TORCH, NUMPY = "plain", "tensorflow", "shards", "torch", "numpy"
_CIPHER = "dsrun.net.encryption"
_LOADERS = (
    _CIPHER,
    "dsrun.worker.image",
    "dsrun.frameworks.numpy.trainer",
    "dsrun.frameworks.shards.trainer",
)
TEMPLATES = {
    PLAIN: Template("dsrun's worker", ("dsrun.worker.server",)),
    TENSORFLOW: Template("TensorFlow", ("dsrun.frameworks.tensorflow.preload", _CIPHER)),
    SHARDS: Template("TensorFlow", ("dsrun.frameworks.tensorflow.shard_runner", *_LOADERS), True),
    TORCH: Template("torch", ("dsrun.torch", *_LOADERS), True),
    NUMPY: Template("NumPy", _LOADERS, True),
}


def has_tensorflow() -> bool:
    """Whether TensorFlow is installed, without the seconds that its import takes."""
    return importlib.util.find_spec("tensorflow") is not None


def server_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """The environment for servers and runners: their agent's, with no rank and no GPU."""
    return {
        "PYTHONHASHSEED": HASH_SEED,
        **without_launcher_variables(environ),
        # GPU memory belongs to the trainers.
        "CUDA_VISIBLE_DEVICES": "-1",
        "HIP_VISIBLE_DEVICES": "-1",
        # gRPC reads this before http_proxy and its kin, which stay for pipelines that need them.
        "grpc_proxy": "",
    }
