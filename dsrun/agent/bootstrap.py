"""How the ranks of a starting service find each other: over MPI, or else through a file.

A *rank* is one of the job's numbered processes. Rank 0 runs the coordinator, and the others need
its *config*, which holds the coordinator's address and the service's secret key.

`MpiWorld` and `FileWorld` have the same interface. Rank 0 gives the others the config with
`sharing`, or says with `call_off` that it could not start. They wait for that in `receive`.
`launched` says whether a launcher, such as mpiexec or srun, has started this process.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dsrun.config import configfile, ownership, placement
from dsrun.config.placement import Placement
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import ConfigError, ServiceUnavailableError
from dsrun.net import network, sealing

_log = logging.getLogger(__name__)

_MPI_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")


class MpiWorld:
    """Ranks that meet over MPI, which is used for one broadcast only, because its waits burn CPU.

    `finalize` is false where the program had initialised MPI itself, and may still need it.
    """

    launched = True

    def __init__(self, mpi: Any, finalize: bool) -> None:
        self._mpi = mpi
        self._finalize = finalize
        self.rank: int = mpi.COMM_WORLD.Get_rank()
        self.size: int = mpi.COMM_WORLD.Get_size()

    @contextlib.contextmanager
    def sharing(self, config: TfDataServiceConfig) -> Iterator[None]:
        self._broadcast(config.to_dict())
        yield

    def call_off(self) -> None:
        self._broadcast(None)

    def receive(self, timeout_s: float) -> TfDataServiceConfig | None:
        """Return rank 0's config, or None if rank 0 could not start, which it reports itself.

        `timeout_s` is not used, since MPI's collective calls have no timeout.
        """
        document = self._broadcast(None)
        return TfDataServiceConfig.from_dict(document) if document else None

    def close(self) -> None:
        if self._finalize:
            self._mpi.Finalize()

    def _broadcast(self, document: dict[str, Any] | None) -> Any:
        """Send rank 0's `document` to all ranks, close this world, and return the document.

        The service's key in it is encrypted with each receiver's public key.
        """
        receivers = self._mpi.COMM_WORLD.gather(sealing.public_key(), root=0)
        # `receivers` is None on every rank but 0, and `document` is None for a call-off.
        copies = receivers and [document and sealing.sealed(document, one) for one in receivers]
        received = self._mpi.COMM_WORLD.scatter(copies, root=0)
        self.close()
        return received and sealing.opened(received)


class FileWorld:
    """Ranks that meet through a private file of rank 0's, beside the config.

    The file is named after the job, so that two jobs with one config path don't mix. `place` is
    this process's rank and job as the environment gives them, or None for a process on its own.
    """

    def __init__(self, place: Placement | None, path: Path) -> None:
        self.launched = place is not None
        self.rank, self.size = (place.rank, place.size) if place else (0, 1)
        job = hashlib.sha256(os.fsencode(place.job_id if place else "")).hexdigest()[:12]
        self._file = configfile.beside(path, f"ranks-{job}")

    @contextlib.contextmanager
    def sharing(self, config: TfDataServiceConfig) -> Iterator[None]:
        if self.size > 1:
            config.write(self._file)
        try:
            yield
        finally:
            ownership.withdraw(self._file, config.service_id)

    def call_off(self) -> None:
        """Do nothing: the folder may be what failed, and the other ranks' wait has a timeout."""

    def receive(self, timeout_s: float) -> TfDataServiceConfig | None:
        try:
            return TfDataServiceConfig.read(self._file, True, timeout=timeout_s)
        except ServiceUnavailableError:
            raise ServiceUnavailableError(
                f"Rank {self.rank} did not find rank 0 in {timeout_s:g} s. See rank 0's log. "
                f"Without mpi4py and an MPI, all ranks must share the folder {self._file.parent}."
            ) from None


def find_world(path: Path, interfaces: Sequence[str] = ()) -> MpiWorld | FileWorld:
    """Find this process's rank and its way to the others, which may mean starting MPI.

    `path` is the config file's. `interfaces` are those of --network-interface.
    """
    loaded = sys.modules.get("mpi4py.MPI")
    in_use = loaded and loaded.Is_initialized() and not loaded.Is_finalized()
    if loaded and in_use and loaded.COMM_WORLD.Get_size() > 1:
        return MpiWorld(loaded, finalize=False)
    # RANK and WORLD_SIZE are often set for the trainers, around the launcher of the service. So
    # they count only if no other launcher's variables give a rank.
    others = {name: value for name, value in os.environ.items() if name != "RANK"}
    place = placement.from_environment(others) or placement.from_environment()
    under_mpi = any(name in os.environ for name in _MPI_VARIABLES)
    if under_mpi and not (place and _is_better_without_mpi(place)):
        world = _start_mpi(place, interfaces)
        if world and (place is None or world.size == place.size):
            return world
        if world:
            # An mpiexec from another MPI than mpi4py's makes every process a world of one.
            _log.debug("mpi4py sees %d ranks, so ranks meet through a file.", world.size)
            world.close()
        elif not place:
            raise ConfigError(
                "An MPI launcher started this process, and only mpi4py can tell its rank. "
                "Install an mpi4py that loads its library, or start the service with `dsrun -np N`."
            )
    return FileWorld(place, path)


def _is_better_without_mpi(place: Placement) -> bool:
    """Whether to meet through a file, although the environment has MPI's variables.

    That holds for a single rank, for ranks that dsrun has started without MPI, and under srun.
    """
    # Whether an MPI library works under srun shows only in MPI_Init, which aborts or hangs if not.
    by_mpiexec = "OMPI_COMM_WORLD_RANK" in os.environ or "MPI_LOCALNRANKS" in os.environ
    by_srun = "SLURM_STEP_NUM_TASKS" in os.environ and not by_mpiexec
    return place.size == 1 or place.launcher == "dsrun" or by_srun


def _start_mpi(place: Placement | None, interfaces: Sequence[str]) -> MpiWorld | None:
    """Join MPI's job. Returns None if mpi4py is missing, broken, or made for another MPI."""
    try:
        import mpi4py

        mpi4py.rc.initialize = False
        from mpi4py import MPI
    except (ImportError, RuntimeError, OSError) as error:
        _log.debug("mpi4py can't be used: %s", error)
        return None
    if MPI.Is_finalized():
        return None
    ours = not MPI.Is_initialized()
    # `foreign` is the kind of launcher that this MPI library can't work with.
    foreign = "mpich" if MPI.get_vendor()[0] == "Open MPI" else "openmpi"
    if ours and place and place.launcher == foreign:
        _log.debug("mpi4py has another MPI than the launcher's, so ranks meet through a file.")
        return None
    if ours:
        _keep_off_container_bridges(interfaces)
        MPI.Init_thread(MPI.THREAD_FUNNELED)
    return MpiWorld(MPI, finalize=ours)


def _keep_off_container_bridges(interfaces: Sequence[str]) -> None:
    """Tell UCX, the network layer of many MPIs, which interfaces to use.

    Those are the user's `interfaces`, or else all but the containers' bridges. Where docker0 has
    the same address on every host, UCX picks it and MPI_Init aborts.
    """
    if any(name.startswith("UCX_") for name in os.environ):
        return  # The user, or dsrun's launcher, has chosen.
    names = dict.fromkeys(name for name, _ in network.own_addresses(interfaces))
    outward = [name for name in names if not name.startswith(network.LOCAL_BRIDGES)]
    if interfaces or 0 < len(outward) < len(names):
        os.environ["UCX_NET_DEVICES"] = ",".join(names if interfaces else outward)
