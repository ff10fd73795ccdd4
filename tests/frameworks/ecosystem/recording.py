"""For the programs beside this file, which know nothing of dsrun. Their argument is a folder."""

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import quiet_gloo  # noqa: F401
import torch

FOLDER = Path(sys.argv[1])


def note(rank, phase, **values):
    """Values named "draws" are random augmentations."""
    plain = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in values.items()}
    with open(FOLDER / f"rank-{rank}.jsonl", "a") as file:
        print(json.dumps({"phase": phase, **plain}), file=file)


def loading(phase, index):
    """The samples that the test has chosen kill their worker, once."""
    kind, _, worker = Path("/proc/self/comm").read_text().strip().partition(":")
    if kind != "runner":
        return
    with contextlib.suppress(FileNotFoundError):
        (FOLDER / f"kill-{phase}-{index}").unlink()
        os.kill(int(worker), signal.SIGKILL)
        time.sleep(60)


class Rows(torch.utils.data.Dataset):
    def __init__(self, phase, length):
        self.phase, self.length = phase, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        loading(self.phase, index)
        x = torch.tensor([index / self.length])
        return {"ids": index, "x": x, "labels": 2 * x, "draws": torch.rand(())}
