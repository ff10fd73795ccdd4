"""`python -m dsrun.process.fork_server FRAMEWORK`: imports it once, and forks a worker's runners.

Its standard input is a socket to the worker, which sends it connections that have proved the key.
It runs none of the user's code, so every runner starts from the same clean process.
"""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import importlib
import json
import os
import pickle
import select
import signal
import socket
import sys
import traceback
from typing import NoReturn

from dsrun.net.channel import Channel
from dsrun.process.spawning import die_with_parent
from dsrun.worker import loader_runner

_MODULES = {"torch": "dsrun.torch", "tensorflow": "dsrun.frameworks.tensorflow.shards.shard_task"}
_ENDINGS_KEPT = 1000


@dataclasses.dataclass
class _Child:
    """`peer` stays open here, so the trainer learns of the end only once its cause is known."""

    peer: socket.socket
    name: str
    pid: int  # 0 once it has ended.


class _Server:
    def __init__(self, worker: socket.socket) -> None:
        self._worker = worker
        self._children: dict[int, _Child] = {}
        self._endings: dict[str, int] = {}
        self._child_ended, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._poll = select.poll()

    def run(self) -> None:
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake)
        self._poll.register(self._worker, select.POLLIN)
        self._poll.register(self._child_ended, select.POLLIN)
        while True:
            descriptor, _ = self._poll.poll()[0]
            if descriptor == self._child_ended:
                os.read(self._child_ended, 4096)
                self._reap()
            elif descriptor in self._children:
                self._drop(descriptor)
            else:
                data, descriptors, _, _ = socket.recv_fds(self._worker, 65536, 1)
                if not data:
                    return
                for received in descriptors:
                    self._fork(socket.socket(fileno=received), data)

    def _drop(self, descriptor: int) -> None:
        """The trainer has hung up, and the runner may be deep in a sample that never ends."""
        self._poll.unregister(descriptor)
        child = self._children.pop(descriptor)
        child.peer.close()
        if child.pid:
            os.kill(child.pid, signal.SIGKILL)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for child in self._children.values():
                    if child.pid == ended[0]:
                        child.pid = 0
                        self._endings[child.name] = os.waitstatus_to_exitcode(ended[1])
                        # Closing it with requests unread would discard answers that are under way.
                        with contextlib.suppress(OSError):
                            child.peer.shutdown(socket.SHUT_WR)
        while len(self._endings) > _ENDINGS_KEPT:
            del self._endings[next(iter(self._endings))]

    def _fork(self, peer: socket.socket, data: bytes) -> None:
        signer, key, hello = pickle.loads(data)
        ending, parent = self._endings.pop(hello["previous"], None), os.getpid()
        try:
            pid = os.fork()
        except OSError as error:
            print(f"Can't start a process for a loader: {error}", file=sys.stderr)
            return peer.close()
        if pid:
            self._children[peer.fileno()] = _Child(peer, hello["name"], pid)
            self._poll.register(peer, select.POLLRDHUP)
            return
        try:
            self._leave_server(parent)
            channel = Channel(peer, signer)
            channel.send({"previous_returncode": ending})
            loader_runner.serve(channel, key, self._report)
        except OSError:
            pass  # The trainer has gone.
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)

    def _leave_server(self, parent: int) -> None:
        _die_with(parent)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.close(self._child_ended)
        os.close(self._wake)
        for child in self._children.values():
            child.peer.close()

    def _report(self, counts: dict[str, float]) -> None:
        with contextlib.suppress(BlockingIOError):  # A busy worker must not hold up the data.
            self._worker.send(json.dumps(counts).encode(), socket.MSG_DONTWAIT)


def _die_with(parent: int) -> None:
    die_with_parent()
    if os.getppid() != parent:
        os._exit(0)


def main(framework: str, parent: str) -> NoReturn:
    _die_with(int(parent))
    worker = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as null:
        os.dup2(null.fileno(), 0)
    with contextlib.suppress(Exception):  # Each runner then fails alike, and tells its trainer.
        importlib.import_module(_MODULES[framework])
    gc.freeze()  # Or each runner's collector would copy the pages that they all share.
    _Server(worker).run()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
