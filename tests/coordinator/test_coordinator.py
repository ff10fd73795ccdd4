"""The real coordinator, with the test playing its agents."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from dsrun import ConfigError, ServiceUnavailableError, TfDataServiceConfig
from dsrun.config.service_options import ServiceOptions
from dsrun.coordinator.hosting import host_service
from dsrun.net.calls import Connection
from dsrun.net.messages.agents import (
    AgentHeartbeat,
    AgentStopping,
    Loaded,
    Orders,
    Outcome,
    PollOrders,
    Register,
    ServerUp,
)
from dsrun.net.messages.status import Route


class Service:
    def __init__(self, stack, path, ranks, options):
        self.path = path
        hosted = stack.enter_context(host_service(path, options, ranks))
        self.config, self.outcome = hosted.config, hosted.outcome
        self._stack = stack
        self.agents = {}

    def register(self, rank):
        connection = self._stack.enter_context(Connection(self.config))
        place = connection.call(Register(rank, "a", 100, ["a"], "m"))
        self.agents[place.rank] = connection
        connection.call(Loaded(place.rank))
        return place

    def up(self, rank, role):
        self.agents[rank].call(ServerUp(rank, role, f"a:{rank}", 1, Route([], "", "", 0), 0, role))

    def await_new_orders(self, rank):
        known = self.agents[rank].call(PollOrders(rank, Orders(), AgentHeartbeat(), 0))
        return lambda: self.agents[rank].call(PollOrders(rank, known, AgentHeartbeat(), 30))

    def start(self, *ranks):
        for rank in ranks:
            place = self.register(rank)
            if place.runs_dispatcher:
                self.up(place.rank, "dispatcher")
            self.up(place.rank, "worker")

    def end(self):
        for connection in self.agents.values():
            connection.close()
        return self.outcome.result(10)


@pytest.fixture
def host(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda ranks, **kw: Service(stack, tmp_path / "c.json", ranks, ServiceOptions(**kw))
    assert {name for name in os.listdir(tmp_path) if name.startswith(".")} <= {".c.json.failed"}


def test_the_file_appears_with_the_last_worker_and_groups_follow_ranks(host):
    service = host(4, dispatchers=2)
    service.start(3, 2, 0)
    assert not service.path.exists()
    assert service.config.compute_client().status()["state"] == "starting"
    service.start(1, None, None)
    config = TfDataServiceConfig.read(service.path)
    assert config.dispatcher_addresses == ("grpc://a:0", "grpc://a:2")
    status = config.compute_client().status()
    assert status["state"] == "ready"
    groups = {worker["rank"]: worker["dispatcher"] for worker in status["workers"]}
    assert groups == {0: 0, 1: 0, 2: 1, 3: 1, 4: 0, 5: 1}


def test_shutdown_removes_the_file_first_and_returns_last(host):
    service = host(1)
    service.start(0)
    new_orders = service.await_new_orders(0)
    with ThreadPoolExecutor() as pool:
        stopping = pool.submit(service.config.compute_client().shutdown)
        assert new_orders().stop.status == 0
        assert not service.path.exists()
        assert not stopping.done()
        assert service.end().status == 0
        stopping.result(10)
    with pytest.raises(ServiceUnavailableError):
        service.config.compute_client().status()


def test_the_first_failure_is_the_one_reported(host):
    service = host(2)
    service.register(0)
    service.register(1)
    service.agents[1].call(AgentStopping(1, Outcome(1, "the cause")))
    service.agents[0].call(AgentStopping(0, Outcome(143, "a consequence")))
    outcome = service.end()
    assert (outcome.status, outcome.reason) == (1, "the cause")


def test_a_slow_start_names_the_missing_ranks(host):
    service = host(3, timeout_s=1)
    service.start(0)
    service.register(1)
    service.await_new_orders(0)()
    reason = service.end().reason
    assert "rank 1 on a has not started its worker; rank 2 has not been heard from" in reason


def test_a_file_that_appears_during_start_up_is_kept(host):
    service = host(1)
    service.path.write_text("notes")
    service.start(0)
    assert "will not overwrite" in service.end().reason
    assert service.path.read_text() == "notes"


def test_ranks_that_do_not_fit_are_refused(host):
    with pytest.raises(ConfigError, match=r"ranks \(3\) .* dispatchers \(2\)"):
        host(3, dispatchers=2)
    service = host(2)
    service.register(0)
    with pytest.raises(ConfigError, match="already has a rank 0"):
        service.register(0)
    with pytest.raises(ConfigError, match="Rank 2 is outside"):
        service.register(2)


@pytest.mark.parametrize(
    "fields",
    [{"dispatchers": 0}, {"dispatchers": 1.5}, {"timeout_s": 0}, {"timeout_s": float("inf")}],
)
def test_options_check_themselves(fields):
    with pytest.raises(ConfigError, match="must be"):
        ServiceOptions(**fields)
