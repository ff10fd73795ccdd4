"""A journal on a small file system of its own."""

import contextlib
import errno
import os

import pytest

from tests.cluster.hosts import UID
from tests.cluster.trainers import ROWS, trainer_on

pytestmark = pytest.mark.cluster


def fill(path):
    with contextlib.suppress(OSError), path.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        path.with_name("more").write_bytes(b"x")


def test_a_full_disk_is_reported_and_trainers_go_on(cluster):
    a, config = cluster.a, cluster.folder() / "compute.json"
    a.admin("mkdir", "/tmp/small")
    a.admin("mount", "-t", "tmpfs", "-o", f"size=1m,uid={UID}", "none", "/tmp/small")
    launch = "-np", 1, "compute", config, "--work-dir", "/tmp/small"
    with a.start_dsrun(*launch, config=config) as service, trainer_on(a) as trainer:
        service.wait_ready()
        fill(a.path("/tmp/small/filler"))
        service.wait_for(lambda: "journal /tmp/small/dispatcher-0 is full" in service.log(), 10)
        service.wait_for(lambda: "is full" in " ".join(cluster.status(config)["warnings"]), 10)
        trainer.assert_fed_by(config, "a")

        (dispatcher,) = cluster.status(config)["dispatchers"]
        a.run("sh", "-c", 'kill -9 "$0"', dispatcher["pid"]).check_returncode()
        service.wait_for(lambda: "starts without a journal" in service.log(), 10)
        service.wait_for(lambda: "the dispatcher is up again" in service.log(), 10)
        assert sorted(trainer.call("stock_epoch", dispatcher["address"], ROWS)) == list(range(ROWS))

    fill(a.path("/tmp/small/filler 2"))
    refused = a.dsrun(*launch)
    assert (refused.returncode, refused.stderr.count("error")) == (1, 1), refused.stderr
    assert "No space left on device" in refused.stderr
    assert "Traceback" not in refused.stderr


def test_a_new_coordinator_does_without_a_full_work_directory(cluster):
    b, config = cluster.b, cluster.folder() / "compute.json"
    b.admin("mkdir", "/tmp/small")
    b.admin("mount", "-t", "tmpfs", "-o", f"size=1m,uid={UID}", "none", "/tmp/small")
    launch = "-np", 2, "compute", config, "--work-dir", "/tmp/small"
    with b.start_dsrun(*launch, config=config) as service:
        service.wait_ready()
        fill(b.path("/tmp/small/filler"))
        first = cluster.status(config, on=b)["workers"][0]["agent_pid"]
        b.run("sh", "-c", 'kill -9 "$0"', first).check_returncode()
        service.wait_for(lambda: "took the service over" in service.log(), 60)
        assert "No space left on device" in service.log()
        assert b.dsrun("stop", config).returncode == 0
        assert service.wait(30) == 0, service.log()
