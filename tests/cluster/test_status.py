"""What only other hosts can show: a slow link in the verdict, and who may scrape the metrics."""

import sys

import pytest

from tests.support import wait_until

pytestmark = pytest.mark.cluster

PORT = 9400  # The host is the test's own.
SCRAPE = """
import http.client, sys
client = http.client.HTTPConnection(sys.argv[1], timeout=10)
client.request("GET", "/metrics")
print(client.getresponse().read().decode())
"""
TRAINER = """
import sys, time
import tensorflow as tf
import dsrun

noise = tf.data.Dataset.range(2000).map(lambda n: tf.random.stateless_uniform([50_000], [n, n]))
for _ in dsrun.send_to_data_service(noise, sys.argv[1]):
    time.sleep(0.01)
"""


@pytest.fixture(scope="module")
def served(cluster):
    config = cluster.folder() / "compute.json"
    launch = "compute", config, "--metrics-port", PORT, "--allow", cluster.b.address
    with cluster.a.start_dsrun(*launch, config=config) as service:
        service.wait_ready()
        yield service


def test_only_admitted_hosts_get_the_metrics(cluster, served):
    def scraped(host):
        return host.run(sys.executable, "-c", SCRAPE, f"{cluster.a.address}:{PORT}").stdout

    assert "dsrun_ready 1.0" in scraped(cluster.b)
    assert scraped(cluster.c) == ""
    wait_until(lambda: f"Refused {cluster.c.address} at --metrics-port" in served.log())
    with cluster.c.start_dsrun("status", served.path, "--watch"):  # That proves the key.
        wait_until(lambda: "dsrun_ready 1.0" in scraped(cluster.c))


@pytest.mark.slow
def test_a_slow_link_is_blamed_and_not_the_workers(cluster, served):
    def report_of_some_seconds():
        report = cluster.status(served.path)
        return any(trainer["elements"] > 60 for trainer in report["trainers"]) and report

    with cluster.b.shaped(20e6), cluster.b.start(sys.executable, "-c", TRAINER, served.path) as job:
        report = wait_until(report_of_some_seconds, 90, job.log)
    assert (report["verdict"]["kind"], report["verdict"]["more_workers"]) == ("network", 0), report
