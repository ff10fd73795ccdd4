"""Runs `program.py`, with or without `dsrun advise`."""

import json
import os
import subprocess
import sys
from pathlib import Path


def command(ranks=1, is_confined=False, **options):
    """One that `is_confined` has a single core."""
    argv = [sys.executable]
    if ranks > 1:
        argv += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        argv += [f"--nproc-per-node={ranks}"]
    confinement = ["taskset", "-c", str(min(os.sched_getaffinity(0)))] * is_confined
    return [*confinement, *argv, str(Path(__file__).with_name("program.py")), json.dumps(options)]


def advised(folder, argv, seconds=2):
    """The JSON document, and what was printed."""
    path = Path(folder, "advice.json")
    own = [sys.executable, "-m", "dsrun", "advise", "--seconds", str(seconds), "--json", path]
    environ = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*own, "--", *argv], capture_output=True, text=True, env=environ, timeout=400
    )
    assert done.returncode == 0, done.stderr
    return json.loads(path.read_text()), done.stdout
