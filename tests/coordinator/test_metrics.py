"""--metrics-port, on real coordinators."""

import asyncio
import contextlib
import http.client
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from dsrun import ConfigError
from dsrun.config.service_options import ServiceOptions
from dsrun.coordinator.hosting import host_role, host_service
from dsrun.coordinator.status.prometheus import Metrics
from dsrun.net.calls import Connection
from dsrun.net.messages.status import GetReport
from dsrun.net.refusals import Refusals
from tests.support.coordinators import dead_config
from tests.support.jobs import free_port
from tests.support.reports import report, trainer, worker


def get(port, path="/metrics", method="GET", **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as client:
        client.request(method, path, headers=headers)
        response = client.getresponse()
        return response.status, response.read().decode()


def samples(port):
    families = text_string_to_metric_families(get(port)[1])
    return {(s.name, *sorted(s.labels.values())): s.value for f in families for s in f.samples}


@contextlib.contextmanager
def serving(document, allow=("127.0.0.1",)):
    async def refuse(caller):
        return "it is a stranger"

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, done = listener.getsockname()[1], threading.Event()
        life = Metrics(lambda: document, allow, refuse, Refusals()).serve(
            listener, asyncio.to_thread(done.wait)
        )
        thread = threading.Thread(target=asyncio.run, args=(life,))
        thread.start()
        try:
            yield port
        finally:
            done.set()
            thread.join()


@pytest.fixture(params=["compute", "serve"])
def host(request, tmp_path):
    with dead_config() as config:
        if request.param == "serve":
            yield lambda port: host_role(config, ServiceOptions(metrics_port=port))
        else:
            yield lambda port: host_service(tmp_path / "c", ServiceOptions(metrics_port=port), 1)


def test_the_figures_are_those_of_the_status_and_unknown_ones_are_absent():
    fleet = [worker(0, restarts=2, bytes=7, making_s=1.5), worker(1, state="lost", cpu_cores=None)]
    with serving(
        report(fleet, [trainer(0.4, job='a"b\n\udcff')], losses_total=3, refused_total=5)
    ) as port:
        found = samples(port)
        assert get(port, Accept="application/openmetrics-text")[1].endswith("# EOF\n")
        assert [get(port, "/x")[0], get(port, method="PUT")[0]] == [404, 405]
    assert found["dsrun_worker_restarts_total", "0", "cpu"] == 2
    assert found["dsrun_worker_bytes_per_second", "0", "cpu"] == 1e7
    assert found["dsrun_worker_bytes_total", "0", "cpu"] == 7
    assert found["dsrun_worker_making_seconds_total", "0", "cpu"] == 1.5
    assert found["dsrun_worker_up", "1", "cpu"] == 0
    assert ("dsrun_worker_cpu_cores", "1", "cpu") not in found
    assert found["dsrun_trainer_waiting_ratio", "0", "0", 'a"b\n?', "gpu"] == 0.4
    assert (found["dsrun_verdict", "workers"], found["dsrun_verdict", "fed"]) == (1, 0)
    assert (found["dsrun_more_workers",], found["dsrun_losses_total",]) == (1, 3)
    assert found["dsrun_refused_total",] == 5


def test_a_scraper_that_trickles_its_request_is_cut_off(monkeypatch):
    monkeypatch.setattr("dsrun.coordinator.status.prometheus._EXCHANGE_S", 0.3)
    with serving(report([], [])) as port, socket.create_connection(("127.0.0.1", port)) as slow:
        with pytest.raises(ConnectionError):
            for _ in range(200):
                slow.sendall(b"x")
                time.sleep(0.05)
        assert get(port, method="HEAD") == (200, "")


def test_a_host_that_is_not_admitted_gets_nothing(caplog):
    with serving(report([], []), ["10.0.0.0/8"]) as port, pytest.raises(ConnectionError):
        get(port)
    assert "Refused 127.0.0.1 at --metrics-port: --metrics-allow" in caplog.text


def test_silent_and_confused_scrapers_hold_up_nothing(host):
    port = free_port()
    with contextlib.ExitStack() as stack, host(port) as hosted:
        for said in [b""] * 70 + [b"GET /metr", b"\r\n\r\n", b"x" * 70_000]:
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(said)
        assert samples(port)["dsrun_open_epochs",] == 0
        with Connection(hosted.config) as connection:
            assert connection.call(GetReport()).trainers == []
    with pytest.raises(ConnectionRefusedError):
        get(port)


def test_on_the_loopback_interface_the_port_is_open_there_alone(host):
    port = free_port()
    with host(port):
        found = [c for c in psutil.Process().net_connections() if c.laddr.port == port]
    assert [connection.laddr.ip for connection in found] == ["127.0.0.1"]


def test_a_taken_port_is_named(host, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        said = f"--metrics-port: Can't listen on port {port} .* already in use"
        with pytest.raises(ConfigError, match=said), host(port):
            pass
    assert not (tmp_path / "c").exists()


def test_a_service_loads_no_library_for_options_that_it_lacks():
    code = "import sys, dsrun.cli.main, dsrun.coordinator.hosting; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "dsrun.coordinator.status.stats" in loaded
    assert not loaded & {"prometheus_client", "rich", "cryptography"}
