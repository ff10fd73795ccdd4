"""Saved states: small dicts of JSON values, from which a loader or a stream resumes.

A state says which loader it is from, and how far that has got. Every state has the same *envelope*:
a version, and a field that names its kind. This module checks the envelope for all of them, and
reads and writes the states of dsrun's Python loaders. For tf.data's, see streams.state.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from dsrun.errors import ConfigError

VERSION = 1
_LONGEST_NAME = 200


def listed(saved: Any) -> Sequence[Any]:
    """Returns as a list what was passed to load_state_dict: one state, or those of all ranks."""
    return saved if isinstance(saved, (list, tuple)) and saved else [saved]


def check_envelope(saved: Any, kind_field: str, newest_version: int, what: str) -> None:
    """Raises ConfigError unless `saved` has a `kind_field` and a version that can be read.

    `what` describes the expected state, for the message.
    """
    if not (isinstance(saved, Mapping) and "version" in saved and kind_field in saved):
        raise ConfigError(
            f"This {type(saved).__name__} is not {what}. Pass what its state_dict() returned."
        )
    if saved["version"] not in range(1, newest_version + 1):
        raise ConfigError(
            f"This state has version {saved['version']!r}, and this dsrun reads those up to "
            f"{newest_version}. Use the release of dsrun that saved it, or a later one."
        )


def write(loader: str, identity: Mapping[str, Any], **progress: Any) -> dict[str, Any]:
    """Makes the state of a loader of the kind `loader`.

    `identity` is all that decides the order of its data, and `progress` is how far it has got.
    """
    return {"version": VERSION, "loader": loader, **identity, **progress}


def check(state: Any, loader: str, identity: Mapping[str, Any]) -> None:
    """Raises ConfigError unless `write` has made this state with the same kind and identity."""
    check_envelope(state, "loader", VERSION, "a loader's state")
    for name, value in {"loader": loader, **identity}.items():
        if field(state, name) != value:
            raise ConfigError(
                f"This state was saved with {name} {state[name]!r}, and here it is {value!r}, so "
                "resuming would skip some data and repeat other. Make the loader as it was, or "
                "start an epoch afresh with set_epoch()."
            )


def past_the_end(position: int) -> ConfigError:
    """The error for a state whose position no epoch reaches."""
    return ConfigError(
        f"This state's position, {position}, is past the end of an epoch. It is damaged, or from "
        "another loader. Pass what this loader's state_dict() returned."
    )


def field(state: Mapping[str, Any], name: str) -> Any:
    """A field of a state. Raises ConfigError if it is missing."""
    if name not in state:
        raise ConfigError(f"This state lacks {name!r}. Pass all that state_dict() returned.")
    return state[name]


def count(state: Mapping[str, Any], name: str) -> int:
    """A field of a state that must be a whole number, 0 or more."""
    return whole(f"The state's {name}", field(state, name))


def whole(name: str, value: Any, least: int | None = 0) -> int:
    """Checks that an argument is a whole number, `least` or more, and returns it as a plain int.

    NumPy's integers are accepted, and bools are not.
    """
    try:
        number = None if isinstance(value, bool) else int(operator.index(value))
    except TypeError:
        number = None
    if number is None or (least is not None and number < least):
        rule = "" if least is None else f", {least} or more"
        raise ConfigError(f"{name} must be a whole number{rule}, not {value!r}.")
    return number


def name(value: Any) -> str | None:
    """Checks a loader's `name` argument, and returns it."""
    if value is not None and not (isinstance(value, str) and 0 < len(value) <= _LONGEST_NAME):
        raise ConfigError(f"name must be a text of 1 to {_LONGEST_NAME} characters: {value!r:.80}.")
    return value
