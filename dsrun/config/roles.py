"""Reads a service's layout, and this process's role in it, from a platform's environment variables.

On Kubernetes, on Slurm or under TF_CONFIG, the platform may start the dispatcher and the workers
itself. There is then no config file. A process's *role* is to be the dispatcher or a worker, and a
trainer has none. SPEC_TYPE, HAS_READERS and the variables that go with them are the conventions of
Twitter's the-algorithm-ml. docs/hosts.md lists them all.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

from dsrun.config import nodelist
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import ConfigError
from dsrun.net import network
from dsrun.net.authentication import KEY_VARIABLE, NO_KEY
from dsrun.net.messages.agents import DISPATCHER, WORKER

_ROLES = {
    "datasetdispatcher": DISPATCHER,
    "dispatcher": DISPATCHER,
    "datasetworker": WORKER,
    "data_worker": WORKER,
}
_POD_PORT, _SLURM_PORT = 5050, 5051


@dataclasses.dataclass(frozen=True)
class PlatformLayout:
    """A service as the platform lays it out, and this process's role in it."""

    platform: str
    dispatcher: tuple[str, int]
    workers: int
    role: str | None  # None in a trainer.
    own: tuple[str, int] | None = None  # A worker's address, where the platform fixes it.
    index: int | None = None  # A worker's number, where the platform gives one.

    def config(self, timeout_s: float = 60) -> TfDataServiceConfig:
        """The config for this service, whose coordinator shares the dispatcher's port."""
        return TfDataServiceConfig(
            dispatchers=1,
            workers_per_dispatcher=self.workers,
            dispatcher_side="compute",
            addresses={self.platform: [self.dispatcher]},
            key=os.fsencode(os.environ.get(KEY_VARIABLE, "").strip()) or NO_KEY,
            timeout=timeout_s,
            dispatcher_addresses=[f"grpc://{network.format_address(*self.dispatcher)}"],
        )


def from_environment(environ: Mapping[str, str] = os.environ) -> PlatformLayout | None:
    """The layout of the service that this job's variables describe, or None if they have none."""
    values = {name: value.strip() for name, value in environ.items() if value.strip()}
    if "DSRUN_DISPATCHER" in values:
        return _from_own_variables(values)
    if "SPEC_TYPE" in values:
        return _from_pods(values)
    if values.get("HAS_READERS", "").lower() == "true":
        return _from_slurm(values)
    return _from_tf_config(values) if "TF_CONFIG" in values else None


def _required(values: Mapping[str, str], name: str, because: str) -> str:
    """The value of a variable that must be set `because` another one is."""
    if name not in values:
        raise ConfigError(f"{because} is set, so {name} must be set too.")
    return values[name]


def _json_object(name: str, text: str) -> dict[str, Any]:
    try:
        document = json.loads(text.lstrip("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{name} is not valid JSON ({error}). Correct it, or unset it.") from None
    if not isinstance(document, dict):
        raise ConfigError(f"{name} must be a JSON object, not {text[:60]!r}.")
    return document


def _whole_number(what: str, value: Any, least: int) -> int:
    if not (str(value).isascii() and str(value).isdigit()) or int(value) < least:
        raise ConfigError(f"{what} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def _from_own_variables(values: Mapping[str, str]) -> PlatformLayout:
    """The layout that DSRUN_DISPATCHER and DSRUN_ROLE give.

    Workers are not listed, so any number can come. TF_CONFIG is left to tf.distribute.
    """
    text, role = values["DSRUN_DISPATCHER"], values.get("DSRUN_ROLE", "trainer").lower()
    host, port = text, _POD_PORT
    with contextlib.suppress(ValueError):
        host, port = network.parse_address(text)
    # A text that has a colon, but could not be parsed as HOST:PORT, is wrong too.
    if not (host and 0 < port < 65536) or (host == text and ":" in text):
        raise ConfigError(f"DSRUN_DISPATCHER must be HOST or HOST:PORT, not {text!r}.")
    if role not in (DISPATCHER, WORKER, "trainer"):
        raise ConfigError(f"DSRUN_ROLE must be dispatcher, worker or trainer, not {role!r}.")
    return PlatformLayout("DSRUN_DISPATCHER", (host, port), 1, None if role == "trainer" else role)


def _from_pods(values: Mapping[str, str]) -> PlatformLayout | None:
    """The layout of a Kubernetes job with SPEC_TYPE, or None if it has no dataset workers."""
    machines = _json_object("MACHINES_CONFIG", values.get("MACHINES_CONFIG", "{}"))
    if machines.get("dataset_worker") is None:
        return None
    job, role = _required(values, "JOB_NAME", "SPEC_TYPE"), _ROLES.get(values["SPEC_TYPE"].lower())
    count = _whole_number(
        "num_dataset_workers in MACHINES_CONFIG", machines.get("num_dataset_workers"), 1
    )
    layout = PlatformLayout("pods", (f"{job}-datasetdispatcher-0", _POD_PORT), count, role)
    if role != WORKER:
        return layout
    last_field = _required(values, "MY_POD_NAME", "SPEC_TYPE").rpartition("-")[2]
    index = _whole_number("The last field of MY_POD_NAME", last_field, 0)
    return dataclasses.replace(layout, own=(f"{job}-datasetworker-{index}", _POD_PORT), index=index)


def _from_slurm(values: Mapping[str, str]) -> PlatformLayout:
    """The layout of a heterogeneous Slurm job: the dispatcher in group 0, workers in group 1."""
    first = nodelist.expand(_required(values, "SLURM_JOB_NODELIST_HET_GROUP_0", "HAS_READERS"))[0]
    group = values.get("SLURM_JOB_NODELIST_HET_GROUP_1")
    role = _ROLES.get(values.get("TASK_TYPE", "").lower())
    layout = PlatformLayout(
        "slurm", (first, _SLURM_PORT), len(nodelist.expand(group)) if group else 1, role
    )
    if role != WORKER:
        return layout
    node = _required(values, "SLURMD_NODENAME", "HAS_READERS")
    task = _whole_number("SLURM_LOCALID", values.get("SLURM_LOCALID", 0), 0)
    return dataclasses.replace(layout, own=(node, _SLURM_PORT + task))


def _from_tf_config(values: Mapping[str, str]) -> PlatformLayout | None:
    """The layout in TF_CONFIG, or None if its cluster has no dispatcher and no data worker."""
    document = _json_object("TF_CONFIG", values["TF_CONFIG"])
    try:
        cluster = {
            _ROLES[name]: [network.parse_address(address.strip()) for address in addresses]
            for name, addresses in document.get("cluster", {}).items()
            if name in _ROLES and addresses
        }
        if not all(0 < port < 65536 for some in cluster.values() for _, port in some):
            raise ValueError
        task = document.get("task", {})
        role, index = _ROLES.get(task.get("type")), task.get("index", 0)
    except (AttributeError, TypeError, ValueError):
        raise ConfigError(
            'TF_CONFIG must look like {"cluster": {"dispatcher": ["host:port"], "data_worker": '
            '["host:port", ...]}, "task": {"type": "data_worker", "index": 0}}.'
        ) from None
    if not cluster:
        return None
    if len(cluster.get(DISPATCHER, [])) != 1 or WORKER not in cluster:
        raise ConfigError("TF_CONFIG needs exactly one dispatcher, and at least one data_worker.")
    layout = PlatformLayout("TF_CONFIG", cluster[DISPATCHER][0], len(cluster[WORKER]), role)
    if role != WORKER:
        return layout
    index = _whole_number("task.index in TF_CONFIG", index, 0)
    if index >= layout.workers:
        raise ConfigError(
            f"task.index in TF_CONFIG is {index}, but it lists {layout.workers} data worker(s)."
        )
    return dataclasses.replace(layout, own=cluster[WORKER][index], index=index)
