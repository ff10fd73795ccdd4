"""Trainers that pause, die, are interrupted, or end before or after the service."""

import contextlib
import gc
import json
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tensorflow as tf

from tests.support import RunningService, running_service, started, wait_until
from tests.support.data import listed
from tests.support.faults import TIMEOUT_S, restart
from tests.support.processes import all_of, from_each

pytestmark = pytest.mark.faults


class Trainer(RunningService):
    def order(self, *words):
        print(json.dumps(words), file=self.process.stdin, flush=True)
        return self.answer(120)

    def answer(self, timeout_s):
        assert select.select([self.process.stdout], [], [], timeout_s)[0], self.log()
        line = self.process.stdout.readline()
        assert line, self.log()
        return json.loads(line)


@contextlib.contextmanager
def trainer_of(service):
    argv = [sys.executable, Path(__file__).with_name("trainer.py"), service.path]
    env, pipe = {**os.environ, "DSRUN_CONFIG": str(service.path)}, subprocess.PIPE
    with started(argv, "", Trainer, env=env, stdin=pipe, stdout=pipe, text=True) as trainer:
        try:
            yield trainer
        finally:
            trainer.process.kill()


def threads(service):
    return sum(from_each(all_of(*service.status()["workers"]), lambda it: it.num_threads()))


def test_a_paused_trainer_loses_nothing_and_a_slow_worker_is_left_alone(service, send):
    def slowly(value):
        time.sleep(TIMEOUT_S + 2)
        return value

    slow = tf.data.Dataset.range(2).map(lambda x: tf.numpy_function(slowly, [x], x.dtype))
    with trainer_of(service) as trainer:
        seen, before = trainer.order("begin"), service.status()
        trainer.process.send_signal(signal.SIGSTOP)
        assert sorted(listed(send(slow))) == [0, 1]
        trainer.process.send_signal(signal.SIGCONT)
        assert sorted(seen + trainer.order("finish")) == list(range(500))
        assert [w["pid"] for w in service.status()["workers"]] == [
            w["pid"] for w in before["workers"]
        ]

        trainer.order("hoard")
        trainer.process.stdin.close()
        assert trainer.process.wait(15) == 0, trainer.log()
        assert "Traceback" not in trainer.log()


def test_a_dead_trainers_jobs_are_freed(service):
    gc.collect()
    with trainer_of(service) as trainer:
        trainer.order("begin")
        trainer.order("finish")
        epochs, before = service.status()["epochs"], threads(service)
        for _ in range(5):
            trainer.order("begin")
            trainer.order("keep")
        assert service.status()["epochs"] >= 5
        assert threads(service) > before + 10
        trainer.process.kill()
        wait_until(lambda: service.status()["epochs"] <= epochs and threads(service) <= before + 2)


def test_ctrl_c_ends_a_trainer_that_waits(service):
    def interrupt(trainer, *order):
        assert trainer.order(*order) == "waiting"
        assert not select.select([trainer.process.stdout], [], [], 1.5)[0]  # It is stuck for good.
        trainer.process.send_signal(signal.SIGINT)

    with trainer_of(service) as trainer:
        for how in "directly", "behind a prefetch", "in a function", "through dds":
            interrupt(trainer, "wait_and_recover", how)
            assert trainer.answer(2) == "interrupted"
        interrupt(trainer, "wait", "behind a prefetch")
        assert trainer.process.wait(10) == -signal.SIGINT, trainer.log()
    for spinning in service.status()["workers"]:  # On the dds job, which filters for ever.
        restart(service, spinning)


@pytest.mark.slow
def test_the_service_ends_once_its_trainers_are_gone(tmp_path):
    with running_service(tmp_path, 1, "--idle-timeout", 1) as service:
        with trainer_of(service) as trainer:
            seen = trainer.order("begin")
            with pytest.raises(subprocess.TimeoutExpired):
                service.process.wait(3)
            assert sorted(seen + trainer.order("finish")) == list(range(500))
        assert service.process.wait(15) == 0
        assert "--idle-timeout" in service.log()
        assert not service.path.exists()


@pytest.mark.slow
def test_a_trainer_exits_cleanly_after_the_service_has_stopped(tmp_path):
    with running_service(tmp_path, 1) as service, trainer_of(service) as trainer:
        trainer.order("hoard")
        service.config.compute_client().shutdown()
        trainer.process.stdin.close()
        assert trainer.process.wait(15) == 0, trainer.log()
