"""A service that is killed, and started again on its work directory. The trainer is on c."""

import contextlib
import signal

import pytest

from tests.cluster.platforms import KEY, SERVE, tf_config
from tests.cluster.trainers import trainer_on
from tests.support import slow

pytestmark = pytest.mark.cluster

ROWS = 6000


def assert_the_epoch_goes_on(trainer, seen):
    rows = [row for row, _ in seen + trainer.call("take")]
    assert sorted(rows) == list(range(ROWS))


@pytest.mark.slow
def test_trainers_and_joined_workers_follow_a_service_to_another_host(cluster):
    a, b, c, d = cluster.a, cluster.b, cluster.c, cluster.d
    folder = cluster.folder()
    config = folder / "compute.json"
    compute = "compute", config, "--work-dir", folder / "work"
    with trainer_on(c) as trainer, contextlib.ExitStack() as stack:
        stack.enter_context(a.start_dsrun(*compute, config=config)).wait_ready()
        joiners = stack.enter_context(c.start_dsrun("-H", "c,d", "join", config))
        joiners.wait_for(lambda: joiners.log().count("joined as worker") == 2)
        trainer.call("begin", config, ROWS)
        seen = trainer.call("take", 100)

        a.kill_all()
        service = stack.enter_context(b.start_dsrun(*compute, config=config))
        service.wait_for(lambda: "ready in" in service.log())
        assert_the_epoch_goes_on(trainer, seen)
        joiners.wait_for(lambda: joiners.log().count("joined as worker") == 4)
        trainer.assert_fed_by(config, "bcd")

        d.kill_all()
        joiners.wait_for(lambda: "on d ended without a word" in joiners.log(), 10)
        trainer.assert_fed_by(config, "bc")
        assert c.dsrun("stop", config).returncode == 0
        assert [service.wait(30), joiners.wait(30)] == [0, 0], joiners.log()
    cluster.wait_until_idle()


@pytest.mark.parametrize("scheme", ["", *slow("file://")], ids=["folder", "url"])
def test_workers_return_to_a_dispatcher_that_the_platform_starts_again(cluster, scheme):
    work = cluster.folder() / "work"
    journal = {"DATASET_JOURNALING_DIR": f"{scheme}{work}"}
    environments = {name: {**env, **KEY, **journal} for name, env in tf_config(cluster).items()}
    with trainer_on(cluster.c, environments["c"]) as trainer, contextlib.ExitStack() as stack:

        def serve(name):
            return stack.enter_context(getattr(cluster, name).start(*SERVE, env=environments[name]))

        _, *workers = map(serve, "abd")
        workers[0].wait_for(lambda: all("joined as worker" in each.log() for each in workers))
        trainer.call("begin", None, ROWS)
        seen = trainer.call("take", 100)

        workers[1].send_signal(signal.SIGSTOP)  # It sees the end only once the dispatcher is back.
        cluster.a.kill_all()
        dispatcher = serve("a")
        dispatcher.wait_for(lambda: workers[0].log().count("joined as worker") == 2)
        workers[1].resume()
        workers[1].wait_for(lambda: workers[1].log().count("joined as worker") == 2)
        assert_the_epoch_goes_on(trainer, seen)
        trainer.assert_fed_by(None, "bd")
        assert sorted(trainer.call("stock_epoch", "grpc://a:5000", 9)) == list(range(9))
        assert len(list(work.glob("dispatcher-0/*/journal_*"))) == 2  # One for each start.
        dispatcher.send_signal(signal.SIGTERM)
        assert [server.wait(30) for server in (dispatcher, *workers)] == [143] * 3
    cluster.wait_until_idle()
