"""Notices when Lightning, accelerate or transformers is given one of dsrun's own loaders.

These libraries adapt only torch's own DataLoader to epochs and ranks. So dsrun's loader reads the
epoch from Lightning's stack frames, and raises where the other two would get wrong data.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from dsrun.errors import ConfigError
from dsrun.frameworks.imports import when_imported

_LIGHTNING = "lightning.pytorch.", "pytorch_lightning."
_ADVICE = (
    "Use torch's own DataLoader with num_workers, and call dsrun.torch.offload() or run the "
    "program under `dsrun compute CONFIG --offload -- COMMAND`."
)


def lightning_epoch(caller: types.FrameType | None) -> int | None:
    """The epoch that Lightning is about to train, if `caller` is Lightning's call of iter().

    It makes that call before it tells samplers the epoch, and tells a loader nothing.
    """
    # It goes up Lightning's frames to the first object that knows the Trainer.
    while caller and _module(caller).startswith(_LIGHTNING):
        # In mid-epoch, Lightning restarts the shorter of several loaders. That is no new epoch of
        # its own.
        if caller.f_code.co_name == "__next__":
            return None
        if trainer := getattr(caller.f_locals.get("self"), "trainer", None):
            return _coming_epoch(trainer.fit_loop) if trainer.training else None
        caller = caller.f_back
    return None


def _coming_epoch(loop: Any) -> int:
    """The epoch that Lightning's fit loop trains next.

    After a checkpoint at an epoch's last batch, Lightning counts that epoch as processed only
    later.
    """
    epochs = loop.epoch_progress.current
    is_over = epochs.started > epochs.processed and loop.epoch_loop.batch_progress.is_last_batch
    return epochs.processed + 1 if is_over else epochs.processed


def refuse_rebuilding(caller: types.FrameType) -> None:
    """Raises if accelerate is reading the loader's dataset in order to make a new loader.

    The new loader would be torch's, and would not shuffle or divide among ranks as dsrun's does.
    """
    if _module(caller) == "accelerate.data_loader":
        raise ConfigError(
            f"accelerate's {caller.f_code.co_name} can't take a dsrun.torch.DataLoader. {_ADVICE}"
        )


def refuse_gathering(caller: types.FrameType, size: int) -> None:
    """Raises if transformers' Trainer is about to evaluate on several ranks.

    It gathers the rows as if the ranks had whole batches in turn.
    """
    is_trainers = _module(caller) == "transformers.trainer"
    if size > 1 and is_trainers and caller.f_code.co_name in ("evaluation_loop", "prediction_loop"):
        raise ConfigError(
            f"Trainer would gather a dsrun.torch.DataLoader's rows in the wrong order. {_ADVICE}"
        )


def watch_accelerate(check: Callable[[Any, Any], None]) -> None:
    """Has `check(accelerator, obj)` called for each object that accelerate is asked to prepare."""

    def checked(prepare: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(prepare)
        def wrapper(accelerator: Any, *given: Any, **named: Any) -> Any:
            for obj in (*given, *named.values()):
                check(accelerator, obj)
            return prepare(accelerator, *given, **named)

        return wrapper

    def install() -> None:
        kind = sys.modules["accelerate.accelerator"].Accelerator
        kind.prepare, kind.prepare_data_loader = map(
            checked, (kind.prepare, kind.prepare_data_loader)
        )

    when_imported("accelerate.accelerator", install)


def refuse_preparing(accelerator: Any) -> None:
    """Raises if the program relies on something that `prepare` does only for torch's loader."""
    missed = {
        "count its steps and gather its rows": accelerator.num_processes > 1,
        "move its batches": accelerator.device_placement and accelerator.device.type != "cpu",
        "apply the gradients at its end": accelerator.gradient_accumulation_steps > 1,
    }
    if what := [text for text, is_needed in missed.items() if is_needed]:
        raise ConfigError(
            f"accelerate does not know a dsrun.torch.DataLoader, and would not {what[0]}. {_ADVICE}"
        )


def refuse_dividing(accelerator: Any, is_shared: bool) -> None:
    """Raises if accelerate would deal out a ServiceDataset wrongly among several ranks.

    Only one way is right: rank 0 reads all of it, and accelerate dispatches the batches.
    `is_shared` says that the service divides the dataset among the ranks already.
    """
    if accelerator.num_processes > 1 and (is_shared or accelerator.dispatch_batches is False):
        raise ConfigError(
            "The service divides a ServiceDataset among the ranks, and accelerate would read it on "
            "rank 0 alone or divide it again. Iterate it without prepare(), or make it with "
            f"rank=0, size=1 and let accelerate dispatch. For a dataset in Python: {_ADVICE}"
        )


def _module(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
