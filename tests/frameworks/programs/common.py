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
    """As a sample from remote storage."""
    time.sleep(float(os.environ["SAMPLE_S"]))
    return value


def digest(array):
    return hashlib.sha256(np.ascontiguousarray(array).tobytes()).hexdigest()[:8]


def report(values):
    (FOLDER / "result.json").write_text(json.dumps(values))
