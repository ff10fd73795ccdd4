"""A trainer on a test host that serves many tests, so that TensorFlow is loaded once."""

import contextlib
import json
import subprocess
import sys

import dsrun
from tests.cluster.hosts import ROOT, Program

PROGRAMS = ROOT / "tests" / "cluster" / "programs.py"
ROWS = 600
# Nothing listens there, so any connection that obeys these fails.
PROXIES = dict.fromkeys(
    ["http_proxy", "https_proxy", "HTTPS_PROXY", "all_proxy", "grpc_proxy"], "http://127.0.0.1:9"
)


class Trainer:
    def __init__(self, process):
        self._process = process

    def call(self, function, *arguments):
        """Run a function of tests/cluster/programs.py. dsrun's errors are raised here."""
        print(json.dumps([function, arguments], default=str), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line, "The trainer ended."
        answer = json.loads(line)
        if "error" in answer:
            raise getattr(dsrun, answer["error"][0])(answer["error"][1])
        return answer["value"]

    def assert_fed_by(self, config, hosts):
        """Every epoch has each row once. A worker can miss out on one, but not on them all."""
        makers = set()
        for _ in range(10):
            self.call("begin", config, ROWS)
            epoch = self.call("take")
            assert sorted(row for row, _ in epoch) == list(range(ROWS))
            makers |= {host for _, host in epoch}
            if len(makers) >= len(hosts):
                break
        assert makers == set(hosts)


@contextlib.contextmanager
def trainer_on(host, env=None, stderr=None):
    argv = host.argv(sys.executable, PROGRAMS)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
    with subprocess.Popen(argv, env=host.environ(env), text=True, **pipes) as process:
        try:
            yield Trainer(process)
        finally:
            Program(None, process, None).end()
