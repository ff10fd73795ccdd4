"""Makes random generators without a seed repeatable, so that data can be read again.

It runs in a runner, the process that runs the user's dataset for a trainer. A generator that would
seed itself from the system draws its seed from `SOURCE` instead.
"""

from __future__ import annotations

import functools
import random
import sys
import types
from typing import Any

import numpy.random.bit_generator

from dsrun.frameworks.imports import when_imported

# Takes the place of the system's entropy. A runner seeds it before it reads the user's data.
SOURCE = random.Random()


@functools.cache
def install() -> None:
    """Makes Python's, NumPy's and webdataset's unseeded generators seed themselves from `SOURCE`.

    That holds for the whole process. os.urandom and the secrets module stay as they are.
    """
    seed = random.Random.seed

    def seed_from_source(self: random.Random, a: Any = None, version: int = 2) -> None:
        seed(self, SOURCE.getrandbits(128) if a is None else a, version)

    random.Random.seed = seed_from_source  # type: ignore[method-assign]
    # The function random.seed was bound to the original method, so it is bound again.
    vars(random)["seed"] = random.seed.__self__.seed  # type: ignore[attr-defined]
    vars(numpy.random.bit_generator)["randbits"] = SOURCE.getrandbits
    when_imported("webdataset", _install_in_webdataset)


def _install_in_webdataset() -> None:
    """Patches webdataset, which seeds its shuffle and resampling from the pid and the time."""
    filters, utilities = sys.modules["webdataset.filters"], sys.modules["webdataset.utils"]
    # Only this module of webdataset sees the change: its pid is 0, and its time comes from SOURCE.
    for module, name, value in ("os", "getpid", int), ("time", "time", SOURCE.random):
        vars(filters)[module] = types.SimpleNamespace(**vars(sys.modules[module]) | {name: value})
    make_seed = utilities.make_seed

    def repeatable_seed(*parts: Any) -> int:
        is_unrepeatable = bool(parts) and isinstance(parts[-1], bytes)  # From os.urandom.
        return SOURCE.getrandbits(31) if is_unrepeatable else make_seed(*parts)

    vars(utilities)["make_seed"] = repeatable_seed
