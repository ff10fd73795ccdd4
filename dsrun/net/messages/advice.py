"""The reports that a command's processes write under `dsrun advise`, each to its own file.

That command watches a training program, and says whether a service would speed up its loaders. The
reports lie in one folder, and a loader has the same `key` in all of them. A *pass* is one iteration
over a loader, and a *step* is the training loop's work between two batches.
"""

import time
from pathlib import Path
from typing import Optional

from dsrun.net import messages
from dsrun.net.messages import Message
from dsrun.net.messages.status import ProfileEntry

# A process claims a piece of work, such as examining a loader, by making a file in the folder whose
# name ends in CLAIM. Once a torch loader is claimed, the launcher starts a service to try it on,
# whose config file there has the name SERVICE_CONFIG.
SERVICE_CONFIG = "compute.json"
CLAIM = ".claim"


class LoopTimes(Message):
    """The times of one trainer's loop over one loader.

    `key` names the loader, alike in each rank.
    """

    key: str
    name: str
    workers: Optional[int] = None  # Its num_workers, or None for tf.data.
    is_iterable: bool = False
    batches: int = 0
    waiting_s: float = 0.0  # The time that the loop has waited for those batches.
    starting_s: float = 0.0  # The part of `waiting_s` before each pass's first batch.
    steps: int = 0
    stepping_s: float = 0.0
    queued_s: float = 0.0  # The part of `stepping_s` in which the loop had no core.
    fed_step_s: float = 0.0  # A step's time while batches were ready, if that was measured.
    batch_bytes: float = 0.0

    @property
    def lost_s(self) -> float:
        """The time that the loader has cost the loop: by making it wait, and by taking its core."""
        return self.waiting_s + self.queued_s


class Trainer(Message):
    """A process with training loops. Its use of cores is measured over `watched_s`."""

    loops: list[LoopTimes]
    watched_s: float = 0.0
    is_done: bool = False
    cores: float = 0.0
    idle_cores: float = 0.0
    own_cpu_s: float = 0.0


class LoadCost(Message):
    """What some batches of a loader took in one process, and in which functions."""

    key: str
    batches: float = 0.0
    computing_s: float = 0.0
    waiting_s: float = 0.0
    entries: list[ProfileEntry] = []
    # The work is Python in the trainer, which the interpreter's lock keeps to one core.
    holds_the_lock: bool = False


class Examined(Message):
    """Whether the service can run a loader: it can unless there is an `obstacle`.

    A `note` names a limit that would hold there.
    """

    key: str
    obstacle: str = ""
    note: str = ""
    # As in torch, each of its num_workers makes a fixed series of batches, so more can't help.
    is_in_streams: bool = False
    is_known: bool = True  # False if its examination has crashed or hung.


KINDS = Trainer, LoadCost, Examined


def write(path: Path, report: Message) -> None:
    """Writes a report beside `path` and renames it, so that no reader sees a part of it."""
    draft = path.with_suffix(f".{time.monotonic_ns()}")
    draft.write_bytes(messages.encode(report))
    draft.replace(path.with_suffix(".report"))


def read_all(folder: Path) -> list[Message]:
    paths = sorted(folder.glob("*.report"))
    return [messages.one_of(messages.parse(path.read_bytes()), *KINDS) for path in paths]
