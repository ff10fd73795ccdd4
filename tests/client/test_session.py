"""A trainer's session with a service that has no worker."""

import types

import pytest

from dsrun import ServiceUnavailableError
from dsrun.client import session
from dsrun.client.target import Target
from dsrun.coordinator.trainers import Trainers
from tests.support import wait_until
from tests.support.clock import Clock
from tests.support.coordinators import answering


def test_the_timeout_leaves_out_a_restarted_services_loading(monkeypatch):
    agent, clock = types.SimpleNamespace(is_loaded=False), Clock()
    registry = types.SimpleNamespace(agents={0: agent}, version=1, clock=clock, dispatchers={})
    registry.usable, registry.leaving, registry.summary = lambda _: {}, list, str
    registry.check_open = tuple
    monkeypatch.setattr(session, "time", types.SimpleNamespace(monotonic=clock))
    trainers = Trainers(registry, types.SimpleNamespace(service_id="id"), lasting=True)

    def wait_for_ten_minutes():
        for _ in range(20):
            clock.now += 30
            opened.hurry()
            wait_until(lambda: opened._heard_at == clock.now)
            opened.check()

    with answering(*trainers.handlers(), timeout_s=60) as config:
        opened = session.TrainerSession(Target(config, 0), "job")
        wait_for_ten_minutes()
        agent.is_loaded = True
        with pytest.raises(ServiceUnavailableError, match="no worker up for 60 s"):
            wait_for_ten_minutes()
        opened.close()
