"""One numbered piece of a loader's data, from the request until the trainer takes it."""

from __future__ import annotations

import dataclasses
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dsrun.errors import PipelineError
from dsrun.net.objects import Parcel

if TYPE_CHECKING:
    from dsrun.client.loaders.link import Link

# Deaths at one position, after the first loss that made the piece a suspect. A whole worker can go
# for many reasons, and a sample has to be caught more often before that is held against it.
_CRASHES = 3
_LOST_WORKERS = 4
_CRASHES_ANYWHERE = 6  # A batch that is too large for the memory dies at no fixed sample.


@dataclasses.dataclass(eq=False)
class Hold:
    """Keeps a series of pieces on one worker, which can go on from where the last one ended."""

    number: int
    link: Link | None = None
    is_released: bool = False


@dataclasses.dataclass(eq=False)
class Death:
    """`returncode` is known where the loader's process alone died, once its worker has said so."""

    position: int
    where: str
    returncode: int | None = None


@dataclasses.dataclass(eq=False)
class Piece:
    """`name` says what is at a position of the piece, such as "Sample 7"."""

    number: int
    request: Parcel
    name: Callable[[int], str]
    hold: Hold | None = None
    is_done: bool = False
    is_suspect: bool = False
    rests_until: float = 0.0  # After a death, its cause is awaited before the next try.
    value: Any = None
    error: Exception | None = None
    deaths: list[Death] = dataclasses.field(default_factory=list)

    def finish(self, value: Any = None, error: Exception | None = None) -> None:
        """The first answer counts."""
        if not self.is_done:
            self.value, self.error, self.is_done = value, error, True

    def cancel(self) -> None:
        """Takes no lock, because the garbage collector may call it in any thread."""
        self.value, self.is_done = None, True

    def take(self) -> Any:
        if self.error:
            raise self.error
        value, self.value = self.value, None
        return value

    def judge(self) -> None:
        """Fails the piece if it has killed too often."""
        last = self.deaths[-1]
        here = [death for death in self.deaths if death.position == last.position]
        crashes = [death for death in self.deaths if death.returncode is not None]
        if not (
            len(set(here) & set(crashes)) >= _CRASHES
            or len(here) >= _LOST_WORKERS
            or len(crashes) >= _CRASHES_ANYWHERE
        ):
            return
        last = next((death for death in reversed(here) if death in crashes), last)
        code = last.returncode
        how = "the whole worker was lost" if code is None else f"it {ending(code)}"
        self.finish(
            error=PipelineError(
                f"{self.name(last.position)} kills the process that loads it: it was tried "
                f"{len(self.deaths) + 1} times, last on {last.where}, where {how}. Load it in the "
                "trainer to see why, then repair it or leave it out."
            )
        )


def ending(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with status {returncode}"
    name = next((s.name for s in signal.Signals if s == -returncode), f"signal {-returncode}")
    return f"was killed by {name}" + (", as by a lack of memory" if name == "SIGKILL" else "")
