"""Fork servers, their pool, and the lifeline, with the template that imports no framework."""

import contextlib
import os
import signal
import subprocess
import sys

import msgspec
import psutil
import pytest

from dsrun.net.messages import Message
from dsrun.net.messages.forks import Fork, Preload
from dsrun.process import forking, templates
from dsrun.process.forking import Child, ForkError
from dsrun.worker.runner_process import DeathCount
from tests.support import is_running, wait_until
from tests.support.jobs import ROOT


class Order(Message):
    code: str


def obey(channel):
    """The children's entry."""
    while True:
        channel.send(Order(repr(eval(channel.receive(Order).code))))


def ask(child, code):
    child.channels[0].send(Order(code))
    return eval(child.channels[0].receive(Order).code)


def forked(context):
    return Child(templates.PLAIN, Fork(f"{__name__}:obey", "test", context), 2)


@pytest.fixture
def context(monkeypatch):
    monkeypatch.chdir(ROOT)
    with contextlib.closing(forking.ForkPool(print)) as pool:
        yield forking.context_here(pool.name)


def test_children_share_a_fork_server_and_report_how_they_ended(context):
    children = [forked(context) for _ in range(3)]
    assert len({ask(child, "os.getppid()") for child in children}) == 1
    children[0].channels[0].send(Order("os._exit(7)"))
    children[1].channels[0].send(Order("os.abort()"))
    children[2].kill()
    assert [child.wait().returncode for child in children] == [7, -signal.SIGABRT, -signal.SIGKILL]


def test_loaders_share_their_imports_and_few_such_fork_servers_stay(context, monkeypatch):
    def preloading(module, value="a"):
        preload = Preload([module, "no_such_module"], {"READ_AT_IMPORT": value})
        return forked(msgspec.structs.replace(context, preload=preload))

    first, second, other = preloading("this"), preloading("this"), preloading("this", "b")
    assert ask(first, "'this' in sys.modules, os.environ['READ_AT_IMPORT']") == (True, "a")
    servers = [ask(child, "os.getppid()") for child in (first, second, other)]
    assert servers[0] == servers[1] != servers[2]
    monkeypatch.setattr(forking, "_PRELOADED", 2)
    monkeypatch.setattr(forking, "_IN_USE_S", 0)
    preloading("wave")
    wait_until(lambda: not is_running(servers[0]))
    assert (is_running(servers[2]), ask(first, "1 + 1")) == (True, 2)


def test_a_kill_ends_a_frozen_child_and_what_it_started(context):
    child = forked(context)
    sleeper = psutil.Process(ask(child, "subprocess.Popen(['sleep', '100']).pid"))
    os.kill(child.pid, signal.SIGSTOP)
    child.kill()
    wait_until(lambda: not is_running(child.pid) and not is_running(sleeper))


def test_a_child_dies_with_its_owner_although_the_owner_has_forked(context):
    program = f"""
import os, sys, time
from {__name__} import forked, forking
child = forked(forking.context_here(sys.argv[1]))
if copy := os.fork():
    print(child.pid, copy, flush=True)
time.sleep(100)
"""
    argv = [sys.executable, "-c", program, context.pool]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as owner:
        child, copy = (psutil.Process(int(pid)) for pid in owner.stdout.readline().split())
        owner.kill()
        try:
            wait_until(lambda: not is_running(child))
        finally:
            copy.kill()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_fork_server_is_replaced_and_its_children_live_on(context, number):
    first = forked(context)
    server = ask(first, "os.getppid()")
    os.kill(server, number)
    assert ask(forked(context), "os.getppid()") != server
    assert ask(first, "1 + 1") == 2
    first.kill()
    assert first.wait().returncode == -signal.SIGKILL


def test_a_fork_server_that_has_hung_up_is_replaced_before_it_has_ended(context, tmp_path):
    """As a killed one does, while it waits for a busy core."""
    (tmp_path / "dying.py").write_text(
        "import os, signal, time\n"
        "def hang_up(*_):\n"
        "    os.closerange(3, 1000)\n"
        "    time.sleep(100)\n"
        "signal.signal(signal.SIGUSR1, hang_up)\n"
    )
    context.environ["PYTHONPATH"] = f"{tmp_path}{os.pathsep}{ROOT}"
    context = msgspec.structs.replace(context, preload=Preload(["dying"], {}))
    server = psutil.Process(ask(forked(context), "os.getppid()"))
    server.send_signal(signal.SIGUSR1)
    wait_until(lambda: server.num_fds() == 3)
    assert ask(forked(context), "os.getppid()") != server.pid
    wait_until(lambda: not is_running(server))


def test_a_failed_import_is_explained(context, tmp_path):
    (tmp_path / "tensorflow.py").write_text("import os; print('no AVX here'); os.abort()")
    context.environ["PYTHONPATH"] = f"{tmp_path}{os.pathsep}{ROOT}"
    with pytest.raises(ForkError, match=r"imports TensorFlow .* SIGABRT.\n  no AVX here"):
        forking.await_import(templates.TENSORFLOW, context)


@pytest.mark.parametrize(
    ("deaths", "is_shared", "verdicts"),
    [
        ([(-signal.SIGSEGV, 0)], False, [True]),
        ([(0, 0)], False, [True]),
        ([(-signal.SIGKILL, 0), (-signal.SIGTERM, 1), (-9, 2)], False, [False, False, True]),
        ([(-signal.SIGKILL, 400 * n) for n in range(9)], False, [False] * 9),
        ([(-signal.SIGSEGV, n) for n in range(3)], True, [False, False, True]),
    ],
)
def test_which_deaths_of_its_runners_fail_a_job(deaths, is_shared, verdicts):
    count = DeathCount()
    assert [count.is_fatal(*death, is_shared=is_shared) for death in deaths] == verdicts
