"""dsrun.start: `dsrun compute` on this host, for as long as a script or a notebook needs it.

The service is started by a *launcher*, a child process that runs the `dsrun` command. A *config*
holds the service's address and key, and the launcher's service writes it to a file once it is
ready. Loaders use by default the config file that DSRUN_CONFIG names.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import click

from dsrun.cli.options import service_options
from dsrun.config import configfile
from dsrun.config.placement import without_launcher_variables
from dsrun.config.polling import POLL_S
from dsrun.config.service_config import CONFIG_VARIABLE, TfDataServiceConfig, check_count
from dsrun.config.service_options import ServiceOptions
from dsrun.errors import ConfigError, ServiceUnavailableError
from dsrun.process.limits import usable_cores
from dsrun.process.watchdog import WatchedProcess

_running: dict[str, _OwnService] = {}  # By the service's id.


class StartedConfig(TfDataServiceConfig):
    """A config that ends its service at the end of a `with` block."""

    def __enter__(self) -> StartedConfig:
        return self

    def __exit__(self, *_: object) -> None:
        if service := _running.get(self.service_id):
            service.end()

    def __eq__(self, other: object) -> bool:
        """Compare equal to a plain config of the same service, such as one read from the file."""
        return isinstance(other, TfDataServiceConfig) and self.to_dict() == other.to_dict()

    def __reduce__(self) -> Any:
        """Pickle as a plain config, since only this process can end the service."""
        return TfDataServiceConfig.from_dict, (self.to_dict(),)


def start(num_proc: int | None = None, **options: Any) -> StartedConfig:
    """Start a service on this host, and return its config once it is ready.

    While it runs, it is the service that loaders use by default. It ends with the `with` block, at
    `config.compute_client().shutdown()`, or else with this process.

    Args:
        num_proc: The number of workers, by default one for each core that it may use.
        options: Those of `dsrun compute`, as in `timeout=30` or `cache_size="2G"`. `allow`,
            `metrics_allow` and `imports` take lists. Without `allow`, other hosts can't reach the
            service.
    """
    num_proc = usable_cores() if num_proc is None else num_proc
    check_count("num_proc", num_proc)
    flags = _flags(options, num_proc)
    argv = [sys.executable, "-m", "dsrun", "-np", str(num_proc), "-H", f"localhost:{num_proc}"]
    argv.append("--log-level=WARNING")
    if not options.get("allow"):
        argv.append("--network-interface=lo")
    service = _OwnService([*argv, "compute"], flags)
    try:
        config = service.wait_until_ready()
    except BaseException:
        service.end()
        raise
    return StartedConfig(**{f.name: getattr(config, f.name) for f in dataclasses.fields(config)})


def _flags(options: dict[str, Any], num_proc: int) -> list[str]:
    """Turn the keyword options of `start` into flags for `dsrun compute`. A wrong one raises
    ConfigError at once.
    """
    known = {option.opts[0][2:].replace("-", "_"): option for option in service_options()}
    known["imports"] = known["import"]  # Python reserves the word `import`.
    flags = []
    for name, value in options.items():
        if name not in known:
            names = ", ".join(sorted(known.keys() - {"import"}))
            raise ConfigError(f"start() has no option {name!r}. It has {names}.")
        if isinstance(option := known[name], click.Option) and option.is_flag:
            if not isinstance(value, bool):
                raise ConfigError(f"{name} must be True or False, not {value!r}.")
            if value:
                flags.append(option.opts[0])
            continue
        values = value if isinstance(value, (list, tuple)) else [value]
        flags += [f"{known[name].opts[0]}={one}" for one in values if one is not None]
    try:
        # The flags are parsed and checked here only so that a mistake raises in the caller.
        parsed = click.Command("start", params=service_options()).make_context("start", flags[:])
    except click.ClickException as error:
        raise ConfigError(error.format_message()) from None
    ServiceOptions(**parsed.params).workers_per_dispatcher(num_proc)
    return flags


class _OwnService:
    """A launcher that this process has started, with its config in a temporary folder.

    It runs in a session of its own, so that Ctrl-C in a notebook interrupts only the cell.
    """

    def __init__(self, launcher: list[str], flags: list[str]) -> None:
        self._path = Path(tempfile.mkdtemp(prefix="dsrun-"), "compute.json")
        # `_earlier` is the default service's config file, to be restored when this service ends.
        self._pid, self._earlier = os.getpid(), os.environ.get(CONFIG_VARIABLE)
        self._id, self._tidying = "", threading.Lock()
        self._watched = WatchedProcess(
            [*launcher, str(self._path), *flags],
            without_launcher_variables(os.environ),
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )

    def wait_until_ready(self) -> TfDataServiceConfig:
        """Wait for the config, make its service this process's default, and return it.

        This needs no timeout, since the launcher exits if the start takes too long.
        """
        while not self._path.exists():
            if not self._watched.running:
                failure = configfile.read_failed_start(self._path)
                why = failure.reason if failure else "See its output above."
                raise ServiceUnavailableError(f"The service has failed to start. {why}")
            time.sleep(POLL_S / 2)
        config = TfDataServiceConfig.read(self._path)
        self._id, _running[config.service_id] = config.service_id, self
        os.environ[CONFIG_VARIABLE] = str(self._path)
        # This thread tidies up after a service that ends in another way, as by `shutdown()`.
        threading.Thread(target=self._tidy_up, name="dsrun-service", daemon=True).start()
        return config

    def end(self) -> None:
        """End the service, unless this process is only a fork of the one that started it."""
        if os.getpid() == self._pid:
            # Releasing has the launcher's watchdog end the launcher and all that it has started.
            self._watched.release()
            self._tidy_up()

    def _tidy_up(self) -> None:
        """Wait for the launcher's end, then restore the former default service and remove the
        folder.
        """
        self._watched.process.wait()
        with self._tidying:
            _running.pop(self._id, None)
            if os.environ.get(CONFIG_VARIABLE) == str(self._path):
                del os.environ[CONFIG_VARIABLE]
                os.environ.update({CONFIG_VARIABLE: self._earlier} if self._earlier else {})
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(self._path.parent)


@atexit.register
def _end_all() -> None:
    for service in list(_running.values()):
        service.end()
