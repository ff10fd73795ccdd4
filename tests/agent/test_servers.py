"""What holds of a running service, seen from outside."""

import ipaddress
import os
import re
import socket
import subprocess
import time

import psutil
import pytest
import tensorflow as tf

from dsrun.net import network
from tests.support import running_service, wait_until
from tests.support.processes import from_each, runners_of

pytestmark = pytest.mark.services


def servers_of(service):
    status = service.status()
    return status["dispatchers"] + status["workers"]


def test_status_names_the_real_servers(service):
    status = service.status()
    assert status["state"] == "ready"
    assert [worker["rank"] for worker in status["workers"]] == [0, 1]
    assert len(status["dispatchers"]) == 1
    for server in servers_of(service):
        (process,) = runners_of(server, kind="stock") or [psutil.Process(server["pid"])]
        ports = {found.laddr.port for found in process.net_connections("tcp")}
        assert server["route"]["inner_port"] in ports
        assert (server["state"], server["restarts"]) == ("up", 0), server["failure"]


def test_with_the_loopback_interface_nothing_serves_beyond_it(service):
    table = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
    pids = [process.pid for process in service.processes()]
    local = [row.split()[3] for row in table if any(f"pid={pid}," in row for pid in pids)]
    assert len(local) > len(servers_of(service))
    guarded = {server["route"]["inner_port"] for server in servers_of(service)}
    for host, port in map(network.parse_address, local):
        assert port in guarded or ipaddress.ip_address(host).is_loopback, (host, port)
    before = service.status()["refused_total"]
    for port in guarded:
        with socket.create_connection(("127.0.0.1", port), 10) as direct:
            assert direct.recv(1) == b""  # gRPC would begin with its settings.
    wait_until(lambda: service.status()["refused_total"] == before + len(guarded))


def test_servers_see_no_gpu_and_agents_and_workers_load_no_framework(service):
    for server in servers_of(service):
        process = psutil.Process(server["pid"])
        assert process.environ()["CUDA_VISIBLE_DEVICES"] == "-1"
        for light in [psutil.Process(server["agent_pid"])] + [process] * ("rank" in server):
            assert not [
                m.path for m in light.memory_maps() if re.search("tensorflow|torch", m.path)
            ]


def test_the_key_is_in_no_log_command_line_or_environment(service):
    shown = from_each(service.processes(), lambda it: [*it.cmdline(), *it.environ().values()])
    assert len(shown) > len(servers_of(service))
    assert service.config.key.hex() not in f"{service.log()} {shown}"


def test_start_up_noise_is_hidden(service):
    wait_until(lambda: service.config.dispatcher_addresses[0] in service.log(), what=service.log)
    assert ".cc:" not in service.log()
    assert "heartbeat_interval_ms" not in service.log()


def test_no_process_spins_while_idle(service):
    processes, used = service.processes(), {}

    def cpu_s():
        used.update(from_each(processes, lambda it: (it.pid, sum(it.cpu_times()[:2]))))
        return sum(used.values())

    samples = [(time.monotonic(), cpu_s())]

    def had_a_quiet_second():
        now, used_s = time.monotonic(), cpu_s()
        samples.append((now, used_s))
        return any(now - then >= 1 and used_s - before_s < 0.1 for then, before_s in samples)

    # Workers may still be finishing what other tests left them.
    assert wait_until(had_a_quiet_second, 60)


def test_a_kernel_that_cannot_keep_users_out_is_warned_of_and_still_serves(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import socket; socket.SO_REUSEPORT = 9999")
    with running_service(tmp_path, 1, env={**os.environ, "PYTHONPATH": str(tmp_path)}) as service:
        warning = "does not let dsrun keep other users off"
        wait_until(lambda: warning in service.log(), what=service.log)
        stock = tf.data.experimental.service.distribute(
            "distributed_epoch", service.config.dispatcher_addresses[0]
        )
        assert list(tf.data.Dataset.range(3).apply(stock).as_numpy_iterator()) == [0, 1, 2]
