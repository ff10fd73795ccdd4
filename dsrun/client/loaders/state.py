"""A loader's state: a small dict of JSON values, which says whose it is and how far it has got."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

from dsrun.errors import ConfigError

VERSION = 1
_LONGEST_NAME = 200


def write(loader: str, identity: Mapping[str, Any], **progress: Any) -> dict[str, Any]:
    """`identity` is all that decides the order of the data."""
    return {"version": VERSION, "loader": loader, **identity, **progress}


def check(state: Any, loader: str, identity: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or "version" not in state:
        raise ConfigError(
            f"This {type(state).__name__} is not a loader's state. Pass what state_dict() returned."
        )
    if state["version"] != VERSION:
        raise ConfigError(
            f"This state has version {state['version']!r}, and this dsrun reads version {VERSION}. "
            "Use the release of dsrun that saved it, or a later one."
        )
    for name, value in {"loader": loader, **identity}.items():
        if field(state, name) != value:
            raise ConfigError(
                f"This state was saved with {name} {state[name]!r}, and here it is {value!r}, so "
                "resuming would skip some data and repeat other. Make the loader as it was, or "
                "start an epoch afresh with set_epoch()."
            )


def past_the_end(position: int) -> ConfigError:
    return ConfigError(
        f"This state's position, {position}, is past the end of an epoch. It is damaged, or from "
        "another loader. Pass what this loader's state_dict() returned."
    )


def field(state: Mapping[str, Any], name: str) -> Any:
    if name not in state:
        raise ConfigError(f"This state lacks {name!r}. Pass all that state_dict() returned.")
    return state[name]


def count(state: Mapping[str, Any], name: str) -> int:
    return whole(f"The state's {name}", field(state, name))


def whole(name: str, value: Any, least: int | None = 0) -> int:
    """A plain int, also for one of NumPy's."""
    try:
        number = None if isinstance(value, bool) else int(operator.index(value))
    except TypeError:
        number = None
    if number is None or (least is not None and number < least):
        rule = "" if least is None else f", {least} or more"
        raise ConfigError(f"{name} must be a whole number{rule}, not {value!r}.")
    return number


def name(value: Any) -> str | None:
    if value is not None and not (isinstance(value, str) and 0 < len(value) <= _LONGEST_NAME):
        raise ConfigError(f"name must be a text of 1 to {_LONGEST_NAME} characters: {value!r:.80}.")
    return value
