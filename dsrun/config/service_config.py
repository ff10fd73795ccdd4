"""The config, which is all that a trainer needs to find a service and prove that it may use it.

ComputeClient is the handle that a config gives its user, to ask for the status or a shutdown.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import msgspec

from dsrun.config import configfile, moves
from dsrun.config.polling import wait_for_config
from dsrun.errors import ConfigError, ServiceUnavailableError
from dsrun.net.calls import Connection, Service, has_answered
from dsrun.net.messages.status import GetStatus, Shutdown

_log = logging.getLogger(__name__)

# Under --sync a host has only copies of the user's files. This variable then names a private folder
# for the service's config file there, and the launcher writes the file that the user has named.
OWN_FOLDER_VARIABLE = "DSRUN_OWN_FOLDER"
CONFIG_VARIABLE = "DSRUN_CONFIG"
_MAX_SECONDS = 1e9  # Sockets and locks overflow on much longer waits.


@dataclass(frozen=True)
class TfDataServiceConfig:
    """Describes one service.

    `addresses` are those of its coordinator, the server that manages it, by network interface.
    `dispatcher_side` says whether TensorFlow's dispatchers run in the service ("compute") or in the
    trainers ("training"). `timeout` is how many seconds the parts wait for each other.
    """

    dispatchers: int
    workers_per_dispatcher: int
    dispatcher_side: str
    addresses: Mapping[str, Sequence[tuple[str, int]]]
    key: bytes = field(repr=False)
    timeout: float = 60
    service_id: str = ""
    dispatcher_addresses: Sequence[str] = ()
    may_move: bool = False  # Another rank takes the coordinator over if it is lost.
    encrypt: bool = False  # It has --encrypt, so TensorFlow's plain gRPC stays on each host.

    def __post_init__(self) -> None:
        check_count("dispatchers", self.dispatchers)
        check_count("workers_per_dispatcher", self.workers_per_dispatcher)
        check_seconds("timeout", self.timeout)
        side, targets = self.dispatcher_side, self.dispatcher_addresses
        if side not in ("compute", "training"):
            raise ConfigError(f"dispatcher_side must be 'compute' or 'training', not {side!r}.")
        if not isinstance(self.key, bytes) or not self.key:
            raise ConfigError("key must be bytes, and not empty.")
        if not isinstance(self.service_id, str):
            raise ConfigError(f"service_id must be text, not {self.service_id!r}.")
        for name in "may_move", "encrypt":
            if not isinstance(value := getattr(self, name), bool):
                raise ConfigError(f"{name} must be true or false, not {value!r}.")
        if not isinstance(targets, (list, tuple)) or not all(isinstance(t, str) for t in targets):
            raise ConfigError(
                f"dispatcher_addresses must be a list of 'grpc://host:port', not {targets!r}."
            )
        # One spelling for each value, so that a config equals its own copy from a file.
        object.__setattr__(self, "addresses", _checked_addresses(self.addresses))
        object.__setattr__(self, "dispatcher_addresses", tuple(t.strip() for t in targets))

    def compute_client(self, verbose: int = 1) -> ComputeClient:
        """A handle that asks the service for its status, or to stop."""
        return ComputeClient(self, verbose)

    def to_dict(self) -> dict[str, Any]:
        """The config as JSON values. It holds the key."""
        return {
            "version": configfile.VERSION,
            "service_id": self.service_id,
            "dispatchers": self.dispatchers,
            "workers_per_dispatcher": self.workers_per_dispatcher,
            "dispatcher_side": self.dispatcher_side,
            "timeout": self.timeout,
            "addresses": {name: [list(a) for a in pairs] for name, pairs in self.addresses.items()},
            "key": self.key.hex(),
            "dispatcher_addresses": list(self.dispatcher_addresses),
            **({"may_move": True} if self.may_move else {}),
            **({"encrypt": True} if self.encrypt else {}),
        }

    @staticmethod
    def from_dict(config: Mapping[str, Any]) -> TfDataServiceConfig:
        """The reverse of `to_dict`. Unknown keys are ignored."""
        if not isinstance(config, Mapping):
            raise ConfigError(f"from_dict needs a mapping, not a {type(config).__name__}.")
        configfile.check_version(config, "This config")
        missing = [name for name in configfile.REQUIRED_FIELDS if name not in config]
        if missing:
            raise ConfigError(f"The config lacks {', '.join(missing)}.")
        try:
            key = bytes.fromhex(config["key"])
        except (TypeError, ValueError):
            raise ConfigError("key must be an even number of hexadecimal digits.") from None
        given = {f.name: config[f.name] for f in fields(TfDataServiceConfig) if f.name in config}
        given["key"] = key
        return TfDataServiceConfig(**given)

    def write(self, filename: str | os.PathLike[str]) -> None:
        """Save the config, readable by its owner alone. No reader ever sees a part of it."""
        configfile.store(configfile.as_path(filename), self.to_dict())

    @staticmethod
    def read(
        filename: str | os.PathLike[str] | None = None,
        wait_for_file_creation: bool = False,
        *,
        timeout: float | None = None,
    ) -> TfDataServiceConfig:
        """Load a config file, by default the one that DSRUN_CONFIG names.

        With `wait_for_file_creation`, wait until the file exists and its service answers: for
        `timeout` seconds, or without limit. A start that fails meanwhile raises at once.
        """
        if filename is None:
            filename = os.environ.get(CONFIG_VARIABLE)
            if not filename:
                raise ConfigError(
                    f"No config was given, and {CONFIG_VARIABLE} is not set. Pass the config "
                    "file's path, run this program as `dsrun compute CONFIG -- COMMAND`, or call "
                    "dsrun.start() first."
                )
        path = configfile.as_path(filename)
        if wait_for_file_creation:
            return wait_for_config(path, timeout, TfDataServiceConfig.read)
        document = configfile.load(path)
        try:
            config = TfDataServiceConfig.from_dict(document)
        except ConfigError as error:
            raise ConfigError(f"{path} is damaged: {error} {configfile.REWRITE}") from None
        moves.note_file(config, functools.partial(TfDataServiceConfig.read, path))
        return config


def reread(config: TfDataServiceConfig) -> TfDataServiceConfig:
    """The same service's config as its file has it now: it may have come back on another host."""
    newer = moves.on_file(config)
    return newer if isinstance(newer, TfDataServiceConfig) else config


def dispatcher_index(config: TfDataServiceConfig, rank: int, size: int | None = None) -> int:
    """The index of the dispatcher that a trainer's rank uses.

    A single dispatcher serves all ranks. If there are several, each serves one rank, and this
    raises ConfigError unless the run's `size` and this `rank` fit their number.
    """
    if config.dispatchers == 1:
        return 0
    if not 0 <= rank < config.dispatchers or size not in (None, config.dispatchers):
        run = f"rank {rank}" if size is None else f"a run of {size} rank(s)"
        raise ConfigError(
            f"This service has {config.dispatchers} dispatchers, one for each rank, and this is "
            f"{run}. Start it with as many --dispatchers as there are ranks, or with one."
        )
    return rank


def check_count(name: str, value: object) -> None:
    """Raises a ConfigError about `name` unless the value is a whole number, 1 or more."""
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ConfigError(f"{name} must be a whole number, 1 or more, not {value!r}.")


def check_seconds(name: str, value: object) -> None:
    """Raises a ConfigError about `name` unless the value can serve as a timeout."""
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not value > 0:
        raise ConfigError(f"{name} must be a number of seconds above 0, not {value!r}.")
    if value > _MAX_SECONDS:
        raise ConfigError(f"{name} must be at most {_MAX_SECONDS:.0f} seconds, not {value!r}.")


def _checked_addresses(addresses: Any) -> dict[str, list[tuple[str, int]]]:
    """The addresses as lists of (host, port) by interface.

    Raises ConfigError if they are not that.
    """
    try:
        checked = {
            name: [(host.strip(), port) for host, port in pairs]
            for name, pairs in addresses.items()
        }
        ports = [port for pairs in checked.values() for _, port in pairs]
        if all(type(port) is int and 0 <= port < 65536 for port in ports):
            return checked
    except (AttributeError, TypeError, ValueError):
        pass
    raise ConfigError(
        f"addresses must map each interface to a list of (host, port), not {addresses!r}."
    )


class ComputeClient:
    """Asks a service for its status, or to stop. Raises ServiceUnavailableError if it is gone."""

    def __init__(self, config: Service, verbose: int = 1) -> None:
        self._config = config
        self._level = logging.INFO if verbose > 1 else logging.DEBUG

    def status(self) -> dict[str, Any]:
        """What `dsrun status --json` prints, less the rates, the trainers and the verdict."""
        # The coordinator may leave just as it is asked. Its successor is then waited for.
        with self._connect() as connection, contextlib.suppress(ServiceUnavailableError):
            return msgspec.to_builtins(connection.call(GetStatus()))
        with self._connect() as connection:
            return msgspec.to_builtins(connection.call(GetStatus()))

    def shutdown(self) -> None:
        """Stop the service, and return once its servers and its config file are gone."""
        name, timeout_s = self._config.service_id, self._config.timeout
        _log.log(self._level, "Stopping the service %s.", name)
        with self._connect() as connection:
            connection.call(Shutdown())
            if not connection.wait_closed(timeout_s):
                raise ServiceUnavailableError(
                    f"The dsrun service {name} agreed to stop, but still runs after "
                    f"{timeout_s:g} s. End it with a signal."
                )

    def _connect(self) -> Connection:
        """Connects to the coordinator.

        A process that has reached the service before waits for a lost coordinator to be replaced.
        One that has not, such as `dsrun status`, fails without that wait.
        """
        return moves.connect(self._config, waits=has_answered(self._config))
