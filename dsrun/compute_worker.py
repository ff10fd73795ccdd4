"""Runs one rank of a service, as a replacement for `horovod.tensorflow.data.compute_worker`.

A *rank* is one of the service's processes that a launcher such as mpirun starts. Each runs a
worker.
"""

from __future__ import annotations

import os

__all__ = ["main"]


def main(
    dispatchers: int,
    dispatcher_side: str,
    configfile: str | os.PathLike[str],
    timeout: float,
    *,
    encrypt: bool = False,
    no_encrypt: bool = False,
) -> None:
    """Serve as this process's rank until the service stops.

    Returns after a shutdown. A failure raises DsrunError, or SystemExit with the rank's status
    where the cause has been logged, so that a script around it never ends as if all were well.
    """
    from dsrun.agent.rank_main import run_rank
    from dsrun.config.service_options import ServiceOptions

    options = ServiceOptions(
        dispatchers,
        timeout,
        dispatcher_side=dispatcher_side,
        encrypt=encrypt,
        no_encrypt=no_encrypt,
    )
    if status := run_rank(os.path.abspath(configfile), options):
        raise SystemExit(status)


if __name__ == "__main__":
    from dsrun.cli.rank import main as command_line

    command_line()
