"""The faults that the soak draws from. Each returns once the service should be able to heal."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
import tensorflow as tf

import dsrun
from dsrun.process.templates import TEMPLATES
from tests.launch.test_elastic import script
from tests.support import is_running, running_service, wait_until
from tests.support.faults import (
    MOVE_TIMEOUT_S,
    agent_of,
    dispatcher,
    kill_everything,
    replaced,
    worker,
)
from tests.support.jobs import ROOT
from tests.support.processes import all_of, fork_server, runners_of, signal_each

RANKS = 3
# Names of this machine stand in for hosts. Each has a host supervisor of its own.
HOSTS = ["localhost:3", "localhost:2 127.0.0.2", "127.0.0.2:3"]
WEIGHTS = {
    "kill_a_worker": 30,
    "kill_all_workers": 8,
    "crash_again_and_again": 5,
    "freeze_a_worker": 6,
    "kill_the_fork_servers": 4,
    "kill_a_workers_runners": 10,
    "kill_the_dispatcher": 10,
    "freeze_the_dispatcher": 2,
    "cut_the_journal_short": 3,
    "kill_a_host": 6,
    "freeze_a_host": 3,
    "kill_the_coordinators_host": 5,
    "freeze_the_coordinators_host": 3,
    "change_the_hosts": 5,
    "kill_the_service": 6,
    "pause_a_trainer": 6,
    "kill_a_third_trainer": 3,
    "abandon_epochs": 4,
    "raise_in_a_pipeline": 4,
}


class Faults:
    def __init__(self, folder, random, stack):
        self.trainers = []
        self.processes = set()
        self._folder, self._random, self._stack = folder, random, stack
        self._start()

    def _start(self):
        options = "--work-dir", self._folder / "work", "--timeout", MOVE_TIMEOUT_S
        options += "--max-restarts", 999
        # A killed service can't remove its temporary files.
        env = {**os.environ, "TMPDIR": str(self._folder)}
        (self._folder / "compute.json").unlink(missing_ok=True)
        self._hosts = HOSTS[0]
        elastic = "--host-discovery-script", self._list_hosts(), "--max-np", RANKS
        elastic += "--blacklist-cooldown-range", 1, 2
        starting = running_service(self._folder, RANKS, *options, launch_args=elastic, env=env)
        self.service = self._stack.enter_context(starting)

    def is_healed(self):
        self.processes.update(self.service.processes())
        status = self.service.status()
        states = [server["state"] for server in status["workers"] + status["dispatchers"]]
        return states.count("up") == RANKS + 1 and set(states) <= {"up", "lost", "left"}

    def _list_hosts(self):
        return script(self._folder, f"printf '%s\\n' {self._hosts}")

    def change_the_hosts(self):
        before = self.service.log().count("draining")
        self._hosts = self._random.choice([hosts for hosts in HOSTS if hosts != self._hosts])
        self._list_hosts()
        wait_until(lambda: self.service.log().count("draining") > before, 90, self.service.log)
        # The coordinator's rank may be among them, and then all workers start again.
        ranks = re.findall(r"draining rank\(s\) ([\d, ]+) on", self.service.log())[-1].split(", ")
        wait_until(
            lambda: not set(map(int, ranks)) & {w["rank"] for w in self._workers()},
            90,
            self.service.log,
        )

    def _workers(self):
        return [entry for entry in self.service.status()["workers"] if entry["state"] == "up"]

    def _hit(self, server, number):
        os.kill(server["pid"], number)
        return replaced(self.service, server, 3 * MOVE_TIMEOUT_S)

    def kill_a_worker(self):
        self._hit(self._random.choice(self._workers()), signal.SIGKILL)

    def kill_all_workers(self):
        for entry in (victims := self._workers()):
            os.kill(entry["pid"], signal.SIGKILL)
        for entry in victims:
            replaced(self.service, entry)

    def crash_again_and_again(self):
        victim = self._random.choice(self._workers())
        for _ in range(3):
            victim = self._hit(victim, signal.SIGSEGV)

    def freeze_a_worker(self):
        self._hit(self._random.choice(self._workers()), signal.SIGSTOP)

    def kill_the_fork_servers(self):
        for template in TEMPLATES:
            if server := fork_server(self.service, template):
                server.kill()
        self.kill_a_worker()

    def kill_a_workers_runners(self):
        """Then the worker too, or enough deaths on it would rightly fail the job."""
        victim = self._random.choice(self._workers())
        killed = wait_until(lambda: runners_of(victim), 3 * MOVE_TIMEOUT_S)
        signal_each(killed, signal.SIGKILL)
        wait_until(lambda: set(runners_of(victim)) - set(killed), 3 * MOVE_TIMEOUT_S)
        self._hit(victim, signal.SIGKILL)

    def kill_the_dispatcher(self):
        self._hit(dispatcher(self.service), signal.SIGKILL)

    def freeze_the_dispatcher(self):
        self._hit(dispatcher(self.service), signal.SIGSTOP)

    def cut_the_journal_short(self):
        workers = self._workers()
        journals = (self._folder / "work").glob("dispatcher-0/*/journal_*")
        journal = max(journals, key=lambda path: path.stat().st_size)
        os.truncate(journal, journal.stat().st_size - 3)
        self.kill_the_dispatcher()
        for entry in workers:
            replaced(self.service, entry, 3 * MOVE_TIMEOUT_S)

    def _lose_a_host(self, *numbers, leads=False):
        """A rank's processes stand in for a host. A frozen one wakes up once it is given up."""
        leader, before = dispatcher(self.service), self.service.log().count("took the service over")
        victim = self._random.choice(
            [w for w in self._workers() if (w["agent_pid"] == leader["agent_pid"]) == leads]
        )
        processes = [agent_of(victim), *all_of(victim), *[psutil.Process(leader["pid"])] * leads]

        def is_given_up():
            if leads:
                return self.service.log().count("took the service over") > before
            return worker(self.service, victim["rank"])["state"] == "lost"

        for number in numbers:
            signal_each(processes, number)
        wait_until(is_given_up, 2 * MOVE_TIMEOUT_S, self.service.log)
        signal_each(processes, signal.SIGCONT)
        wait_until(lambda: not any(map(is_running, processes)), 2 * MOVE_TIMEOUT_S)

    def kill_a_host(self):
        self._lose_a_host(signal.SIGSTOP, signal.SIGKILL)

    def freeze_a_host(self):
        self._lose_a_host(signal.SIGSTOP)

    def kill_the_coordinators_host(self):
        self._lose_a_host(signal.SIGSTOP, signal.SIGKILL, leads=True)

    def freeze_the_coordinators_host(self):
        self._lose_a_host(signal.SIGSTOP, leads=True)

    def kill_the_service(self):
        kill_everything(self.service)
        self._start()

    def pause_a_trainer(self):
        process = self._random.choice(self.trainers).process
        process.send_signal(signal.SIGSTOP)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(self._random.uniform(0.5, 4))
        process.send_signal(signal.SIGCONT)

    def kill_a_third_trainer(self):
        argv = [sys.executable, ROOT / "tests/faults/trainer.py", self.service.path]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(argv, text=True, **pipes) as process:
            print('["begin"]', file=process.stdin, flush=True)
            assert process.stdout.readline()
            process.kill()

    def abandon_epochs(self):
        sent = dsrun.send_to_data_service(tf.data.Dataset.range(10**9), self.service.config)
        for _ in range(5):
            assert len(list(sent.take(3))) == 3

    def raise_in_a_pipeline(self):
        broken = tf.data.Dataset.from_tensor_slices(["1", "two"]).map(tf.strings.to_number)
        with pytest.raises(tf.errors.InvalidArgumentError, match="two"):
            list(dsrun.send_to_data_service(broken, self.service.config))
