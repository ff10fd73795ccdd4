"""Prints, as JSON, which MPI library mpi4py loads, or else `ABSENT` if there is no mpi4py.

The launcher runs it in a process of its own, since loading a broken library can crash.
"""

from __future__ import annotations

import json
import os

ABSENT = "no mpi4py"


def main() -> None:
    import psutil

    try:
        import mpi4py
    except ModuleNotFoundError:
        return print(ABSENT)

    mpi4py.rc.initialize = False
    from mpi4py import MPI

    vendor, version = MPI.get_vendor()
    mapped = [region.path for region in psutil.Process().memory_maps()]
    libraries = [path for path in mapped if os.path.basename(path).startswith("libmpi")]
    print(json.dumps({"vendor": vendor, "version": version, "libraries": libraries}))


if __name__ == "__main__":
    main()
