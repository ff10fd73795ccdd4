"""The launcher across hosts, with commands that need no TensorFlow."""

import importlib.metadata
import json
import re
import shutil
import signal
import site
import subprocess
import sys
import time

import pytest

from tests.cluster.hosts import PYTHONS
from tests.cluster.network import SSH_PORT
from tests.launch.environments import NO_MPI
from tests.launch.programs import program

pytestmark = pytest.mark.cluster

WAYS = {**{name: {"mpi": name} for name in PYTHONS}, "no-mpi": {"env": NO_MPI.variables}}
ODD_VALUE = "s3cret = 'x' \"y\" $HOME `id` \\ é\n;"
ODD_ENVIRONMENT = {
    "BASH_FUNC_module%%": "() {  eval `true $*`\n}",
    "a.b-c d": "1",
    "EMPTY": "",
    "UID": "x",
    "OPTIND": "x",
    "LONG": "x y" * 30000,
    "http_proxy": "http://127.0.0.1:9",
}
REPORT = """
import json, os, socket, sys
from mpi4py.MPI import COMM_WORLD as world
names = world.allgather(socket.gethostname())
values = [os.environ[name] for name in ("ODD", "http_proxy")]
print(json.dumps([names, sys.executable, os.getcwd(), sys.argv[1:], values]))
"""


def reports(done):
    assert done.returncode == 0, done.stderr
    return [json.loads(line.partition(" ")[2]) for line in sorted(done.stdout.splitlines())]


@pytest.mark.parametrize("mpi", PYTHONS)
def test_ranks_form_one_world_and_get_everything_intact(cluster, mpi):
    folder = cluster.folder("my 'runs' $é;")
    (folder / "hosts").write_bytes("a slots=2\r\n[fd77::2]\r\n# d\r\nc:1\r\n".encode("utf-8-sig"))
    words = [":", "a b", "", "$HOME;'\"\\", "é\n"]
    done = cluster.a.dsrun(
        *("--hostfile", "hosts", "-p", SSH_PORT, "-i", cluster.spare_key, "-x", f"ODD={ODD_VALUE}"),
        *(PYTHONS[mpi], "-c", REPORT, *words),
        mpi=mpi,
        cwd=folder,
        env=ODD_ENVIRONMENT,
    )
    values = [ODD_VALUE, ODD_ENVIRONMENT["http_proxy"]]
    assert reports(done) == [[list("aabc"), str(PYTHONS[mpi]), str(folder), words, values]] * 4
    assert "s3cret" not in done.stderr
    cluster.wait_until_idle()


@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
def test_an_installation_can_have_spaces_in_its_path(cluster, mpi):
    prefix = cluster.folder("my env é")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", prefix], check=True)
    prefix.chmod(0o755)
    source = PYTHONS[mpi].parents[1]
    no_python = shutil.ignore_patterns("python*", "*ctivate*")
    for part in ("bin", "lib", "etc", "share"):
        if (source / part).exists():
            options = {"symlinks": True, "ignore": no_python, "dirs_exist_ok": True}
            shutil.copytree(source / part, prefix / part, **options)
    (packages,) = prefix.glob("lib/python*/site-packages")
    borrow = f"import site; site.addsitedir({site.getsitepackages()[0]!r})"
    (packages / "borrowed.pth").write_text(borrow)
    python = prefix / "bin" / "python"
    done = cluster.c.run(
        *(python, "-m", "dsrun", "--mpi", "-H", "a,b", python, "-c", REPORT),
        env={"ODD": "", "http_proxy": ""},
    )
    assert [report[:2] for report in reports(done)] == [[["a", "b"], str(python)]] * 2


@pytest.mark.parametrize("way", WAYS)
def test_nothing_outlives_kill_9_of_the_launcher(cluster, way):
    folder = cluster.folder()
    # Process ids repeat between hosts, so each has its own folder.
    script = 'mkdir "$0/$(hostname)" && exec "$@" "$0/$(hostname)"'
    command = ["sh", "-c", script, folder, *program("stubborn_family")]
    with cluster.c.start_dsrun("-H", "a,b", *command, **WAYS[way]) as job:
        job.wait_for(lambda: len(list(folder.glob("*/daemon-*"))) == 2)
        job.send_signal(signal.SIGKILL)
        cluster.wait_until_idle()


@pytest.mark.parametrize("way", ["debian", "no-mpi"])
def test_a_failed_rank_is_named_with_its_host(cluster, way):
    script = '[ "$(hostname)" = b ] && exit 7; exec sleep 300'
    done = cluster.c.dsrun("-H", "b,c:2", "sh", "-c", script, **WAYS[way])
    assert done.returncode == 7
    rank = 2 if way == "debian" else 0  # Open MPI 4 starts with the launcher's host.
    assert done.stderr.splitlines()[-1] == f"dsrun: error: rank {rank} on b exited with status 7"
    cluster.wait_until_idle()


def test_open_mpis_own_choice_of_interfaces_stands(cluster):
    home = cluster.folder()
    (home / ".openmpi").mkdir()
    (home / ".openmpi/mca-params.conf").write_text("btl_tcp_if_exclude = lo,docker0\n")
    done = cluster.c.dsrun(
        *("-H", "c,d", "-x", "HOME", PYTHONS["debian"], "-c", REPORT),
        mpi="debian",
        env={"HOME": str(home), "ODD": "", "http_proxy": ""},
    )
    assert [report[0] for report in reports(done)] == [["c", "d"]] * 2


def test_a_host_that_can_not_call_back_is_named(cluster):
    with cluster.c.refusing(cluster.b):
        launch = cluster.c.dsrun("-H", "a,b", "true")
        doctor = cluster.c.dsrun("-H", "a,b", "doctor")
    assert (launch.returncode, doctor.returncode) == (1, 1)
    assert "b can't connect back" in launch.stderr
    assert ["connect back" in row for row in doctor.stdout.splitlines()] == [False, False, True]


@pytest.mark.parametrize(
    ("interface", "said"),
    [("lo", "Loopback leads to no other host"), ("bond0,eth0", "matches nothing on b")],
)
def test_a_network_that_the_hosts_do_not_share_is_refused(cluster, interface, said):
    config = cluster.folder() / "compute.json"
    done = cluster.c.dsrun("-H", "a,b", "--network-interface", interface, "compute", config)
    assert done.returncode == 1
    assert said in done.stderr


def test_doctor_shows_each_host(cluster):
    done = cluster.c.dsrun("-H", "a:2,b,c", "--network-interfaces", "eth0,ens5,bond0", "doctor")
    rows = [line.split() for line in done.stdout.splitlines()[1:]]
    assert done.returncode == 0, done.stdout + done.stderr
    assert [(row[0], row[-2].split(",")[0], row[-1]) for row in rows] == [
        (host.name, host.address, "ok") for host in cluster.hosts[:3]
    ]
    assert all(importlib.metadata.version("torch") in row for row in rows)
    with cluster.a.shaped(50e6):
        shown = cluster.c.dsrun("-H", "a", "doctor").stdout
    assert 0 < int(re.search(r"(\d+) Mbit/s", shown)[1]) < 100


def test_ssh_never_asks_for_a_password_or_overrides_a_strict_setting(cluster):
    asked = cluster.folder() / "asked"
    askpass = asked.with_name("askpass")
    askpass.write_text(f"#!/bin/sh\ntouch {asked}\n")
    askpass.chmod(0o755)
    env = {"SSH_ASKPASS": str(askpass), "SSH_ASKPASS_REQUIRE": "force"}
    cluster.add_name("strict", cluster.d)
    settings = cluster.c.path("/etc/ssh/ssh_config.d/strict.conf")
    settings.write_text("Host strict\nStrictHostKeyChecking yes\n")
    done = cluster.c.dsrun("-H", "a,strict", "-p", SSH_PORT, "true", env=env)
    assert done.returncode == 1
    assert "a: tester@a: Permission denied" in done.stderr
    assert "strict: Host key verification failed" in done.stderr
    assert not asked.exists()


def test_every_unfit_host_is_reported_in_time(cluster):
    # In each host's own /tmp: a Python that b lacks, and packages of other releases on a and d.
    for host in (cluster.a, cluster.c, cluster.d):
        host.admin("ln", "-s", sys.prefix, "/tmp/env")
    record = cluster.a.path("/tmp/extra/tensorflow-2.0.0.dist-info")
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: tensorflow\nVersion: 2.0.0\n")
    cluster.d.path("/tmp/extra").mkdir()
    cluster.d.path("/tmp/extra/dsrun.py").write_text("__version__ = '0.0.1'")
    # This address leads to an interface of c's own on which nothing ever answers.
    cluster.c.admin("ip", "neigh", "add", "172.17.0.9", "lladdr", "2:0:0:0:0:9", "dev", "docker0")

    config = cluster.folder() / "compute.json"
    launch = ["/tmp/env/bin/python", "-m", "dsrun", "-H", "a,b,d,nowhere,172.17.0.9"]
    for command in (["compute", config], ["doctor"]):
        began = time.monotonic()
        done = cluster.c.run(
            *launch, "--start-timeout", 8, *command, env={"PYTHONPATH": "/tmp/extra"}
        )
        assert time.monotonic() - began < 8 + 10  # Python itself has to start and end.
        assert done.returncode == 1
        lines = {line.split()[0].rstrip(":"): line for line in _lines(done)}
        assert "TensorFlow is 2.0.0" in lines["a"]
        assert "no Python at /tmp/env/bin/python" in lines["b"]
        assert "dsrun is 0.0.1" in lines["d"]
        assert "Could not resolve" in lines["nowhere"]
        assert "timed out" in lines["172.17.0.9"] or "no answer" in lines["172.17.0.9"]
    cluster.wait_until_idle()


def _lines(done):
    return [line.removeprefix("dsrun: ") for line in (done.stdout + done.stderr).splitlines()]


def test_a_shaped_link_carries_no_more_than_its_rate(cluster):
    ssh = "ssh", "-o", "StrictHostKeyChecking=accept-new", "d", "head -c 2000000 /dev/zero"
    with cluster.d.shaped(bits_per_s=8e6):
        began = time.monotonic()
        assert len(cluster.c.run(*ssh).stdout) == 2_000_000
        assert time.monotonic() - began > 1.5
