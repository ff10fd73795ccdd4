"""The reports that a command's processes write under `dsrun advise`, each to its own file."""

import time
from pathlib import Path
from typing import Optional

from dsrun.net import messages
from dsrun.net.messages import Message
from dsrun.net.messages.status import ProfileEntry

SERVICE_CONFIG = "compute.json"  # The launcher starts this service once there is a claim.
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
    waiting_s: float = 0.0  # For those batches.
    starting_s: float = 0.0  # The part of that before each pass's first batch.
    steps: int = 0
    stepping_s: float = 0.0
    queued_s: float = 0.0  # The part of that in which the loop had no core.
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
    holds_the_lock: bool = False  # It is Python in the trainer, which has one core at most.


class Examined(Message):
    """Whether the service can run a loader: it can unless there is an `obstacle`.

    A `note` names a limit that would hold there.
    """

    key: str
    obstacle: str = ""
    note: str = ""
    is_in_streams: bool = False  # It uses no more workers than its num_workers.
    is_known: bool = True  # Unless its examination has crashed or hung.


KINDS = Trainer, LoadCost, Examined


def write(path: Path, report: Message) -> None:
    """Writes a report beside `path` and renames it, so that no reader sees a part of it."""
    draft = path.with_suffix(f".{time.monotonic_ns()}")
    draft.write_bytes(messages.encode(report))
    draft.replace(path.with_suffix(".report"))


def read_all(folder: Path) -> list[Message]:
    paths = sorted(folder.glob("*.report"))
    return [messages.one_of(messages.parse(path.read_bytes()), *KINDS) for path in paths]
