"""An image: the process that holds one loader's dataset on a host, and forks its runners.

It makes no sample, so each runner begins with an untouched copy, as a fork of the trainer would.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import socket
import threading
from collections.abc import Callable
from typing import Any

from dsrun.net import class_ids, local, pickles
from dsrun.net.channel import ENDINGS, Channel
from dsrun.net.codec import ObjectCodec
from dsrun.net.local import LocalChannel
from dsrun.net.messages.forks import Fork
from dsrun.net.payload import Arrival, LoaderTask
from dsrun.process import fork_server, offsets
from dsrun.worker import loader_runner, runner
from dsrun.worker.orders import Handoff, Setup
from dsrun.worker.runner import WorkerLink

_held: list[Any] = []  # Nothing that came in a payload is ever freed.


def main(control: LocalChannel, _: LocalChannel) -> None:
    """Loads the task that a trainer sends, and then forks runners until the worker hangs up.

    The image has no thread but this one, which keeps its forks safe.

    `class_ids` is told that this process has only the classes that it is sent. The second channel,
    to the coordinator, is not used.
    """
    setup = control.receive(Setup)
    runner.report_refusals(control)
    runner.import_modules(setup)
    handoff, (descriptor,) = control.receive_with_descriptors(Handoff)
    listener = local.listen(setup.image)
    class_ids.become("image")
    with contextlib.suppress(*ENDINGS):
        channel = Channel(socket.socket(fileno=descriptor), handoff.signer)
        unpack = functools.partial(_unpack, setup.config.key)
        if get_task := loader_runner.load(channel, setup.config.service_id, unpack):
            gc.freeze()
            become = functools.partial(_become_runner, get_task, offsets.of_open_files())
            fork_server.ForkServer(listener, become).run(until=control.fileno())


def _unpack(
    key: bytes, data: memoryview, buffers: list[memoryview]
) -> Callable[[], tuple[LoaderTask, Arrival]]:
    """Unpickles the task, and returns a function that gives it to a runner.

    That function unpickles it anew in each runner, if loading has started a thread.

    With the task comes an `Arrival`: the random generators and the copies of shared memory in the
    task, which a runner must set up.
    """

    def load() -> tuple[LoaderTask, Arrival]:
        _held.append(loaded := pickles.loads(data, key, buffers))
        (_, task), _, (generators, shared, _) = loaded
        return task, Arrival(generators, shared)

    threads_before, first = threading.active_count(), load()
    # Objects that have started a thread, as fsspec's do, would wait for it for ever in a fork.
    return load if threading.active_count() > threads_before else lambda: first


def _become_runner(
    get_task: Callable[[], tuple[LoaderTask, Arrival]],
    files: dict[int, int],
    request: Fork,
    descriptors: list[int],
) -> None:
    """In a new fork of the image: waits for a trainer's channel, and serves its requests.

    `files` has the offsets of the image's input files. A fork would share those offsets with the
    other runners, so this runner first makes them its own.
    """
    control, to_coordinator = fork_server.settle_in(request, descriptors)
    worker = WorkerLink(control, to_coordinator)
    offsets.make_own(files)
    if isinstance(channel := next(worker.orders(), None), Channel):
        loader_runner.LoaderRunner(channel, ObjectCodec(), worker).start_and_serve(get_task)
