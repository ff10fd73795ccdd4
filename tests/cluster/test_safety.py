"""Workers on a and b feed a trainer on c. Another user is on each, and the switch listens in."""

import contextlib
import json
import signal
import sys

import pytest

import dsrun
from dsrun.net import network
from dsrun.net.refusals import CHANGED
from tests.cluster.capture import capturing
from tests.cluster.hosts import ROOT, UID
from tests.cluster.network import DATA_NETWORK
from tests.cluster.platforms import KEY, SERVE, tf_config
from tests.cluster.test_elastic import Reading
from tests.cluster.trainers import trainer_on
from tests.launch.test_elastic import script
from tests.support import wait_until
from tests.support.faults import TIMEOUT_S
from tests.support.logs import log_of

pytestmark = pytest.mark.cluster

NEIGHBOUR = UID + 1
HALVES, CODE = ["7f3a-marker", "-of-the-data"], "marker-of-the-code"
SECRET = {"DATABASE_URL": "postgres://me:marker-of-the-environment@db"}
DATA = ["".join(HALVES[::-1]), "".join(HALVES)]


@pytest.fixture(scope="module")
def trainer(cluster):
    with log_of(["the trainer"]) as log, trainer_on(cluster.c, SECRET, log) as started:
        started.call("take", 0)  # It has loaded TensorFlow.
        yield started


@contextlib.contextmanager
def serving(
    cluster, *options, launch=("-H", "a,b", "--network-interface", DATA_NETWORK), mpi="openmpi"
):
    others, config = cluster.processes(), cluster.folder() / "compute.json"
    with cluster.c.start_dsrun(
        *launch, "compute", config, *options, config=config, env=SECRET, mpi=mpi
    ) as service:
        yield service.wait_ready()
    for host in cluster.a, cluster.b, cluster.d:
        wait_until(lambda host=host: set(host.processes()) <= others)


def listening(host):
    """The TCP ports and the abstract sockets of dsrun's processes there."""
    rows = [row.split() for row in host.admin("ss", "-Hlnptx").splitlines() if "sshd" not in row]
    ports = {network.parse_address(row[4])[1] for row in rows if row[0] == "tcp"}
    return sorted(ports), [row[4][1:] for row in rows if row[4].startswith("@")]


def ways_in(cluster, host, uid):
    """What the user `uid` on `host` gets into, by kind."""
    ports, names = listening(host)
    hosts = {each.address: listening(each)[0] for each in (cluster.a, cluster.b)}
    memory = host.run("find", "/proc", "-maxdepth", 3, "-lname", "/memfd:*", root=True).stdout
    stored = host.admin("find", "/tmp", "/dev/shm", "-xdev", "-type", "f", "-uid", UID)
    files = (memory + stored).splitlines()
    service = {"hosts": {**hosts, "127.0.0.1": ports, "::1": ports}, "names": names, "files": files}
    argv = sys.executable, ROOT / "tests" / "cluster" / "neighbour.py", json.dumps(service)
    done = host.run(*argv, uid=uid)
    assert done.returncode == 0, done.stderr
    return [line for line in done.stdout.splitlines() if line]


def test_another_user_gets_nothing_while_the_owner_reads_on(cluster, trainer):
    for host in (
        cluster.a,
        cluster.b,
        cluster.c,
    ):  # Open MPI's daemons that earlier tests killed leave folders.
        host.admin("find", "/tmp", "-xdev", "-path", "/tmp/prted.*", "-delete")
    with serving(cluster, "--metrics-port", 9400) as service:
        reading = Reading(trainer, service)
        reading.until_fed_by("ab")
        dispatcher = cluster.status(service.path, on=cluster.b)["dispatchers"][0]["address"]
        for host in cluster.a, cluster.b, cluster.c:
            assert ways_in(cluster, host, NEIGHBOUR) == []
            reading.until_fed_by("ab")
        assert trainer.call("through_dds", service.path) == list(range(5))
        assert sorted(trainer.call("stock_epoch", dispatcher, 9)) == list(range(9))
        reading.finish()

        # The same tries find the owner's ways in, from the other host too.
        own = ways_in(cluster, cluster.b, UID)
        kinds = {line.split()[0] for line in own + ways_in(cluster, cluster.a, UID)}
        assert kinds == {"grpc", "metrics", "as", "socket", "file"}
        assert f"grpc {' '.join(map(str, network.parse_address(dispatcher)))}" in own
        with trainer_on(cluster.b) as stock:
            assert sorted(stock.call("stock_epoch", dispatcher, 9)) == list(range(9))

        service.wait_for(lambda: f"Refused user {NEIGHBOUR} at 127.0.0.1" in service.log(), 30)
        assert service.log().count("cross the network in plain text") == 1
        refused = cluster.status(service.path)["refused_total"]
        assert refused > 100 > service.log().count("Refused")
        assert f"Refused {refused} connection" in cluster.a.dsrun("status", service.path).stdout

        # With the key, the same user is welcome.
        copy = service.path.parent.parent / "for the neighbour.json"
        copy.write_text(service.path.read_text())
        assert cluster.b.dsrun("status", copy, uid=NEIGHBOUR).returncode == 0
        ways = ways_in(cluster, cluster.b, NEIGHBOUR)
        assert [way for way in ways if way.startswith("grpc 127.0.0.1")]
        assert {way.split()[0] for way in ways} == {"grpc", "metrics"}
        trainer.call("forget")


def test_a_config_that_another_user_has_planted_is_not_followed(cluster):
    config = dsrun.TfDataServiceConfig(1, 1, "compute", {"lo": [("127.0.0.1", 9)]}, b"theirs")
    planting = "sh", "-c", "cat > /tmp/planted.json; mkdir -m 777 /tmp/planted"
    cluster.a.run(*planting, input=json.dumps(config.to_dict()), uid=NEIGHBOUR).check_returncode()
    for arguments in [
        ("status", "/tmp/planted.json"),
        ("compute", "/tmp/planted.json"),
        ("compute", "/tmp/mine.json", "--work-dir", "/tmp/planted"),
    ]:
        done = cluster.a.dsrun(*arguments)
        assert done.returncode == 1
        assert f"belongs to another user ({NEIGHBOUR})" in done.stderr


def markers_in(packets, key):
    markers = {"data": DATA[1], "samples": DATA[0], "code": CODE, "calls": "PollOrders"}
    markers |= {"grpc": "tensorflow.data", "key": key.hex()}
    markers |= {"environment": SECRET["DATABASE_URL"]}
    found = {name for name, text in markers.items() if text.encode() in packets}
    return found | ({"key"} if key in packets else set())


@pytest.mark.parametrize(
    ("flags", "mpi", "shown"),
    [([], "openmpi", set()), (["--no-encrypt"], "mpich", {"data", "samples"})],
    ids=["default", "no-encrypt"],
)
def test_what_the_link_shows(cluster, trainer, flags, mpi, shown):
    launch = "-H", "a,b", "--network-interface", DATA_NETWORK, "-x", "DATABASE_URL"
    with capturing(cluster) as packets, serving(cluster, *flags, launch=launch, mpi=mpi) as service:
        key = dsrun.TfDataServiceConfig.read(service.path).key
        assert trainer.call("marked_epochs", service.path, HALVES, CODE) == DATA
        assert "plain text" not in service.log()
    assert markers_in(packets, key) == shown


@pytest.mark.slow
def test_a_changed_byte_toward_a_worker_is_counted(cluster, trainer):
    """Nothing else is refused here, not even what the dispatcher sends to b for a stock reader."""
    with serving(cluster, "--encrypt", "--allow", cluster.d.address) as service:
        with trainer_on(cluster.d) as allowed:
            assert allowed.call("through_dds", service.path) == list(range(5))
        assert cluster.status(service.path)["refused_total"] == 0
        with cluster.b.changing_one_packet(f"ip saddr {cluster.c.address} meta length > 2000"):
            assert sorted(trainer.call("noisy_epoch", service.path, False)) == list(range(300))
        wait_until(lambda: cluster.status(service.path)["refused_total"] == 1, 30, service.log)
        line = f"Refused data from {cluster.c.address}: it was changed"
        service.wait_for(lambda: line in service.log(), 30)


class TestEncrypted:
    @pytest.fixture(scope="class")
    @classmethod
    def service(cls, cluster):
        with serving(cluster, "--encrypt", "--allow", cluster.d.address) as running:
            yield running

    def test_no_host_is_admitted_outside_of_allow(self, cluster, service, trainer):
        trainer.assert_fed_by(service.path, "ab")
        dispatcher = cluster.status(service.path, on=cluster.c)["dispatchers"][0]["address"]
        assert trainer.call("register_graph", dispatcher).startswith("UNAVAILABLE")
        reason = "only the hosts of --allow may connect in plain text"
        service.wait_for(lambda: reason in service.log(), 30)
        assert ways_in(cluster, cluster.b, NEIGHBOUR) == []
        with pytest.raises(dsrun.ConfigError, match=r"--allow .*10\.77\.0\.3"):
            trainer.call("through_dds", service.path)

    @pytest.mark.parametrize("ordered", [True, False])
    def test_a_changed_byte_in_the_data_costs_no_element(self, cluster, service, trainer, ordered):
        trainer.call("warnings")
        source = cluster.a if ordered else cluster.b  # Like lines are logged once a minute.
        with cluster.c.changing_one_packet(f"ip saddr {source.address} meta length > 20000"):
            rows = trainer.call("noisy_epoch", service.path, ordered)
        assert (rows if ordered else sorted(rows)) == list(range(300))
        said = [line for line in trainer.call("warnings") if line.startswith("Refused")]
        assert said == [f"Refused data from {source.address}: {CHANGED}."]

    @pytest.mark.parametrize("ordered", [True, False])
    def test_a_changed_byte_from_the_coordinator_costs_none(
        self, cluster, service, trainer, ordered
    ):
        port = dsrun.TfDataServiceConfig.read(service.path).addresses["lo"][0][1]
        trainer.call("begin", service.path, 3000, ordered)
        seen = trainer.call("take", 100)
        with cluster.c.changing_one_packet(f"tcp sport {port} meta length > 110"):
            wait_until(lambda: "packets 1 " in cluster.c.admin("nft", "list", "ruleset"))
            seen += trainer.call("take")
        assert sorted(row for row, _ in seen) == list(range(3000))
        trainer.assert_fed_by(service.path, "ab")


@pytest.mark.slow
def test_nothing_shows_while_a_service_grows_moves_and_comes_back(cluster, trainer):
    folder = cluster.folder()
    launch = "-np", 1, "--max-np", 2, "--host-discovery-script", script(folder, "echo a; echo b")
    # Waits stand for work, so further runners on one worker would leave no need for a second.
    options = "--timeout", TIMEOUT_S, "--work-dir", folder / "work", "--max-runners", 1
    with capturing(cluster) as packets, serving(cluster, *options, launch=launch) as service:
        key = dsrun.TfDataServiceConfig.read(service.path).key
        reading = Reading(trainer, service)
        reading.until_fed_by("ab")
        with cluster.d.start_dsrun("join", service.path) as joiner:
            reading.until_fed_by("abd")
            cluster.a.kill_all()
            reading.until_fed_by("bd")
            service.send_signal(signal.SIGKILL)
            cluster.b.kill_all()
            again = "compute", service.path, *options
            with cluster.a.start_dsrun(*again) as successor:
                successor.wait_for(lambda: "ready in" in successor.log())
                reading.until_fed_by("ad")
                reading.finish()
                trainer.call("forget")
                assert "may have been seen" not in successor.log()
            assert "Traceback" not in joiner.log()
    assert markers_in(packets, key) == set()


@pytest.mark.slow
def test_serve_encrypts_for_a_trainer_that_has_only_the_key(cluster):
    environments = {name: {**env, **KEY} for name, env in tf_config(cluster).items()}
    short = cluster.a.run(*SERVE, "--encrypt", env={**environments["a"], "DSRUN_KEY": "short"})
    assert (short.returncode, "16 characters" in short.stderr) == (1, True)
    with capturing(cluster) as packets, contextlib.ExitStack() as stack:
        for name, flags in ("a", ["--encrypt"]), ("b", ["--encrypt"]), ("d", []):
            stack.enter_context(
                getattr(cluster, name).start(*SERVE, *flags, env=environments[name])
            )
        trainer = stack.enter_context(trainer_on(cluster.c, environments["c"]))
        assert trainer.call("marked_epochs", None, HALVES, CODE) == DATA
        trainer.assert_fed_by(None, "bd")
    assert markers_in(packets, KEY["DSRUN_KEY"].encode()) == set()
