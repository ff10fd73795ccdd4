"""For the programs beside this file, which know nothing of dsrun. Their argument is a folder."""

import hashlib
import json
import os
import sys
import time
from pathlib import Path

import numpy as np

FOLDER = Path(sys.argv[1])
SAMPLES = int(os.environ["SAMPLES"])


def slowly(value):
    """As a sample from remote storage, or one that takes CROWDING times as long off the service."""
    is_in_runner = Path("/proc/self/comm").read_text().startswith("runner:")
    crowding = 1 if is_in_runner else float(os.environ.get("CROWDING", 1))
    time.sleep(crowding * float(os.environ["SAMPLE_S"]))
    return value


def digest(array):
    return hashlib.sha256(np.ascontiguousarray(array).tobytes()).hexdigest()[:8]


def report(values):
    (FOLDER / "result.json").write_text(json.dumps(values))
