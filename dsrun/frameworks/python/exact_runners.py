"""The runners of dsrun's own loaders. Forks of the trainer check them, and may stand in."""

from __future__ import annotations

import os
import weakref
from typing import Any

from dsrun.client.loaders.checked import CheckedRunners
from dsrun.client.loaders.runner_pool import RunnerPool
from dsrun.client.loaders.service import LoaderService
from dsrun.client.loaders.splits import LocalShare
from dsrun.client.target import LoaderTarget
from dsrun.frameworks.python import packing
from dsrun.frameworks.python.inheritance.memory import TooMuchSharedError
from dsrun.frameworks.python.local_image import LocalImage
from dsrun.frameworks.python.packing import PythonTask
from dsrun.net.payload import Arrival
from dsrun.process import templates

_MOST_STAND_INS = 8


class ExactRunners:
    """One loader's. Its tie to the service ends with this object and the last of its streams."""

    def __init__(
        self, target: LoaderTarget, name: str | None, what: str, template: str | None = None
    ) -> None:
        self._target, self._name, self._what, self._template = target, name, what, template
        self._service: LoaderService | None = None

    def open(self, task: PythonTask, lanes: int = 0) -> RunnerPool:
        """For a new pass. It pickles here, since TensorFlow and JAX may hang in a fork."""
        if not self._service or self._service.pid != os.getpid():
            self._service = LoaderService(self._target.find, self._name)
            weakref.finalize(self, self._service.close)
        service, key, obstacle = self._service, self._target.config.key, ""
        service.begin_pass()
        payload: Any = None
        try:
            payload = packing.pack(task, key, self._what, self._template, service.whole)
        except TooMuchSharedError as error:
            obstacle = str(error)
        generators = payload.generators if payload else []
        can_fork = generators is not None and (not payload or payload.template != templates.SHARDS)
        image = LocalImage(task, Arrival(generators or [], []), lambda *_: payload)
        provider = CheckedRunners(service, image, can_fork)
        provider.begin()
        if obstacle:
            provider.stay_local(obstacle)
        stand_ins = min(len(os.sched_getaffinity(0)), _MOST_STAND_INS)
        stream = RunnerPool(provider, lanes, LocalShare(0, stand_ins))
        stream.needs = self
        return stream

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_service": None}
