"""Elastic services on this host. They run without TensorFlow, so that a rank starts at once."""

import itertools
import json
import os
import signal
import time
import urllib.request

import numpy as np
import psutil
import pytest

import dsrun
from dsrun.launch.elastic import discovery
from dsrun.launch.host_list import Host
from dsrun.launch.spec import LaunchSpec
from tests.launch.environments import NO_MPI
from tests.support import is_running, wait_until
from tests.support.jobs import free_port
from tests.support.processes import own_worker_pid

PLAIN = NO_MPI.without("tensorflow")


class Slow:
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.02)
        return np.array([index, own_worker_pid()])


def script(folder, text):
    draft = folder / "draft"
    draft.write_text(f"#!/bin/sh\n{text}\n")
    draft.chmod(0o755)
    return draft.rename(folder / "list hosts.sh")


def workers(service):
    try:
        return {w["rank"]: w for w in service.status()["workers"] if w["state"] == "up"}
    except dsrun.ServiceUnavailableError:
        return {}


def lines(service, words):
    return [line for line in service.log().splitlines() if words in line]


@pytest.mark.parametrize(
    "output",
    ["a:2\\nb\\n", "\\357\\273\\277a:2\\r\\n\\r\\n b \\r\\n", "a slots=2\\nb # spot\\na:2"],
    ids=["clean", "windows", "repeated"],
)
def test_a_script_lists_hosts_as_for_horovod(tmp_path, output):
    spec = LaunchSpec(discovery_script=script(tmp_path, f"printf '{output}'"), slots_per_host=3)
    assert discovery.run_script(spec) == (Host("a", 2), Host("b", 3))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("echo a; echo no credentials >&2; exit 3", "exited with status 3: no credentials."),
        ("echo '<html>'", "line 1: can't read '<html>' as a host"),
        ("sleep 600", "took more than 1 s"),
        ("yes a", "far too much"),
        ("true", "only 0 usable slot(s) in 1 s, and 1 are needed"),
    ],
)
def test_a_script_that_gives_no_hosts_at_the_start_is_one_error(tmp_path, text, message):
    options = "--start-timeout", 1, "--host-discovery-script", script(tmp_path, text)
    done = PLAIN.run(*options, "compute", tmp_path / "c.json")
    (line,) = done.stderr.splitlines()
    assert (done.returncode, message in line) == (1, True), line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-np 2 --min-np 3 compute c", "-np (2) must be at least --min-np (3)"),
        ("-np 4 --max-np 3 compute c", "-np (4) must be at most --max-np (3)"),
        ("--min-np 4 --max-np 3 compute c", "--min-np (4) must be at most --max-np (3)"),
        ("--max-np 0 compute c", "--max-np must be from 1"),
        ("--blacklist-cooldown-range 9 1 compute c", "the lower first"),
        ("-H a --host-discovery-script s compute c", "only one of -H"),
        ("-np 2 --min-np 1 compute c --dispatchers 2", "at least --dispatchers"),
        ("--max-np 2 join c", "--max-np does not apply to 'join'"),
        ("--max-np 2 true", "--max-np does not apply to 'true'"),
        ("--het-group 1 compute c", "is no heterogeneous Slurm job"),
    ],
)
def test_wrong_options(arguments, message):
    done = PLAIN.run(*arguments.split())
    (line,) = done.stderr.splitlines()
    assert (done.returncode, message in line) == (2, True), line


@pytest.mark.timed
def test_a_starved_trainer_gets_more_workers_up_to_the_limit(tmp_path):
    path, port = tmp_path / "c.json", free_port()
    options = "--max-np", 3, "--output-filename", tmp_path / "logs"
    with PLAIN.start(
        path, *options, "compute", path, "--metrics-port", port, "--max-runners", 1
    ) as service:
        config = service.wait_ready().config
        rows = []
        for batch in dsrun.DataLoader(Slow(), 4, compute_config=config):
            rows += batch.tolist()
            if lines(service, "staying at") or len(rows) > 6000:
                break
        assert [index for index, _ in rows] == list(range(len(rows)))
        assert {pid for _, pid in rows} == {worker["pid"] for worker in workers(service).values()}
        grown, stays = lines(service, " workers: ")
        assert "growing from 1 to 3 workers: trainers wait" in grown
        assert "staying at 3 workers" in stays and "--max-np" in stays
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert b"\ndsrun_wanted_workers 3.0\n" in opener.open(f"http://127.0.0.1:{port}").read()

        config.compute_client().shutdown()
        assert service.process.wait(30) == 0
        assert not lines(service, "warning") + lines(service, "lost a rank")
        assert not any(map(is_running, service.processes()))
    saved = [file.read_text() for file in (tmp_path / "logs").glob("rank.*/stderr")]
    assert len(saved) == 3
    assert config.key.hex() not in "".join(saved)


@pytest.mark.services
def test_the_workers_follow_the_scripts_hosts(tmp_path, caplog):
    """Two names of this machine stand in for two hosts."""
    path, hosts = tmp_path / "c.json", script(tmp_path, "echo localhost:2")
    options = "-np", 2, "--max-np", 2, "--host-discovery-script", hosts, "--start-timeout", 10
    with PLAIN.start(
        path, *options, "--blacklist-cooldown-range", 1, 2, "compute", path, "--max-runners", 1
    ) as service:
        batches, rows = (
            iter(dsrun.DataLoader(Slow(), compute_config=service.wait_ready().config)),
            [],
        )

        def read_until(condition):
            wait_until(lambda: rows.extend(next(batches).tolist()) or condition(), 40, service.log)

        def is_fed_by(*ranks):
            up = workers(service)
            return set(up) == set(ranks) and {pid for _, pid in rows[-20:]} == {
                w["pid"] for w in up.values()
            }

        for count, broken in enumerate(["echo 'not a host'", "true"], 1):
            script(tmp_path, broken)
            read_until(lambda: len(lines(service, "The hosts stay as they are")) == count)  # noqa: B023
            script(tmp_path, "echo localhost:2")
            read_until(lambda: len(lines(service, "works again")) == count)  # noqa: B023
        assert is_fed_by(0, 1)

        script(tmp_path, "echo localhost:1; echo 127.0.0.1")
        read_until(lambda: is_fed_by(0, 2) and lines(service, "worker 1 on"))
        assert lines(service, "draining rank(s) 1 on localhost")
        assert "Lost the loader" not in caplog.text

        os.kill(workers(service)[2]["agent_pid"], signal.SIGKILL)
        read_until(lambda: is_fed_by(0, 3))
        assert lines(service, "127.0.0.1 has lost a rank, and gets no new one for 1 s")

        leader = psutil.Process(workers(service)[0]["agent_pid"])
        script(tmp_path, "echo 127.0.0.1:2")
        read_until(
            lambda: not is_running(leader) and len(up := workers(service)) == 2 and is_fed_by(*up)
        )
        assert lines(service, "the coordinator moves to rank")

        for worker in workers(service).values():  # With no rank left, it starts new ones.
            os.kill(worker["agent_pid"], signal.SIGKILL)
        read_until(
            lambda: (
                len(lines(service, "took the service over")) >= 2
                and len(up := workers(service)) == 2
                and is_fed_by(*up)
            )
        )
        assert [index for index, _ in rows] == list(range(len(rows)))
        service.processes()
        service.process.send_signal(signal.SIGINT)
        assert service.process.wait(30) == 130
        assert not any(map(is_running, service.processes()))
    assert os.listdir(tmp_path) == [hosts.name]


@pytest.mark.services
def test_open_shards_move_to_a_worker_that_joins(tmp_path, caplog):
    path = tmp_path / "c.json"
    with PLAIN.start(path, "compute", path, "--max-runners", 1) as service:
        config = service.wait_ready().config
        makers, read = tmp_path / "makers", []

        def noted(shard):  # A record must be the same in each reading, so its maker is noted apart.
            for record in itertools.count():
                time.sleep(0.005)
                with makers.open("a") as file:
                    print(json.dumps([shard, record, own_worker_pid()]), file=file)
                yield [shard, record]

        def last_makers():
            made = list(map(json.loads, makers.read_text().split("\n")[-101:-1]))
            return {(shard, pid) for shard, _, pid in made}

        records = iter(dsrun.from_shards(range(4), noted, config))
        read += itertools.islice(records, 40)
        with PLAIN.start(path, "join", path) as joiner:
            wait_until(
                lambda: read.append(next(records)) or len(workers(service)) == 2, 30, joiner.log
            )
            pids = sorted(worker["pid"] for worker in workers(service).values())

            def are_shared():
                read.extend(itertools.islice(records, 20))
                last = last_makers()
                return len(dict(last)) == 4 and sorted(pid for _, pid in last) == sorted(pids * 2)

            wait_until(are_shared, 40, last_makers)
            read += itertools.islice(records, 400)
            wait_until(are_shared, 10, last_makers)
            records.close()
    assert read == [[number % 4, number // 4] for number in range(len(read))]
    assert not caplog.text
