"""Says at the command's end what became of its loaders. The program's log level can't hide it."""

from __future__ import annotations

import contextlib
import secrets
import shutil
from pathlib import Path

import msgspec

from dsrun.config.offload_options import OffloadOptions
from dsrun.logs import LOGGER, event
from dsrun.net import messages
from dsrun.net.messages.launch import LoaderSummary
from dsrun.net.messages.status import describe_loader

_MOST_ALIKE = 4  # More loaders of one kind, as one for each evaluation, share a line.


def folder_beside(config: Path) -> Path:
    """Trainers on any host can see it, as they see the config. The first of them makes it."""
    return config.absolute().with_name(f".dsrun-summaries-{secrets.token_hex(8)}")


def tell(folder: Path, offload: OffloadOptions | None) -> bool:
    """Also removes the folder. Returns whether any process has had a loader."""
    loaders = _merged(_read(folder))
    shutil.rmtree(folder, ignore_errors=True)
    for one in loaders:
        text = describe_loader(one.name, one.batches, one.by_service, one.waiting_s, one.note)
        say = LOGGER.info if one.by_service else LOGGER.warning
        say("%s", text, extra=event("loader", loader=msgspec.to_builtins(one)))
    if offload and not any(one.by_service for one in loaders):
        unseen = (
            " No process of the command was seen to use a torch DataLoader. If one did, it has "
            "lost dsrun's variables: pass the environment on, or call dsrun.torch.offload()."
        )
        LOGGER.warning("no loader was offloaded.%s", "" if loaders else unseen)
    return bool(loaders)


def _read(folder: Path) -> list[list[LoaderSummary]]:
    """Those of each process."""
    found = []
    for path in sorted(folder.glob("*.json")):
        with contextlib.suppress(OSError):  # ProtocolError is one.
            found.append(messages.convert(messages.parse(path.read_bytes()), list[LoaderSummary]))
    return found


def _merged(processes: list[list[LoaderSummary]]) -> list[LoaderSummary]:
    """Ranks make the same loaders in the same order, and each loader has one line for all ranks."""
    groups: dict[tuple[str, int], LoaderSummary] = {}
    for loaders in processes:
        seen: dict[str, int] = {}
        for one in loaders:
            seen[one.name] = number = min(seen.get(one.name, 0) + 1, _MOST_ALIKE)
            name = (
                one.name if number == 1 else f"{one.name} #{number}{'+' * (number == _MOST_ALIKE)}"
            )
            total = groups.setdefault((one.name, number), LoaderSummary(name, 0, 0, 0.0, ""))
            total.batches += one.batches
            total.by_service += one.by_service
            total.waiting_s += one.waiting_s
            total.note = total.note or one.note
    return list(groups.values())
