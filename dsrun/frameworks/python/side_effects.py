"""Keeps a probe from changing what the real pass over a dataset will read.

A probe is a fork of the trainer (the user's training process) that makes a few samples, only so
that they can be compared with a remote host's. They are thrown away. So it may not write shared
memory, move or rewrite its source's files, or take anything from a queue: over a connection it may
fetch only what can be fetched again, which is files. A probe that tries is ended, with an exit
status that tells why. All of this module runs in the probe.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import ctypes
import faulthandler
import fcntl
import logging
import mmap
import os
import re
import resource
import signal
import socket
import ssl
import stat
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from dsrun.client.loaders.probes import TAKES_FROM_ITS_SOURCE, WRITES_SHARED_MEMORY
from dsrun.frameworks.python.inheritance import memory
from dsrun.frameworks.python.inheritance.files import open_descriptors
from dsrun.net import shared_memory
from dsrun.net.payload import LoaderTask

# A file's time comes from a coarse clock, which may be behind by so much.
_CLOCK_TICK_S = 0.01

# These packages use connections only to fetch files. "fsspecIO" is the name of fsspec's thread.
_FILE_CLIENTS = {"fsspec", "fsspecIO", "huggingface_hub"}
# These packages may connect, and each HTTP request that they send is then judged.
_WEB_CLIENTS = {"http", "urllib3", "httpcore", "httpcore2"}
_HTTP_REQUEST = re.compile(rb"([A-Z]+) (\S+) HTTP/")
# Matches a URL whose path ends in a name with a suffix, such as /data/train-01.tar?version=2.
_FILE_URL = re.compile(rb"(\w+://[^/]+)?/([^?]*/)?[^?/]+\.\w+(\?|$)")

# From linux/bpf_common.h, seccomp.h and prctl.h.
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _AND, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x54, 0x06
_CALLER_LOW, _CALLER_HIGH, _FAMILY, _TYPE = 8, 12, 16, 24
_KILL, _ALLOW = 0x80000000, 0x7FFF0000
_NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER = 38, 22, 2
_STUB_BYTES = 32  # The system call comes this early in libc's socket().


def prevent(task: LoaderTask, own_descriptors: list[int]) -> None:
    """Silences this process, and has it end where it would write shared memory or use up a sample.

    Logs, pipes and connections are redirected to /dev/null, except for `own_descriptors`. Writes to
    shared memory go to a private copy, and are noticed in the task's `check`, which the runner
    calls on each result. Connections are guarded only for a task that `may_read_a_queue`, since a
    sample that has an index can be read again.
    """
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open(os.devnull, "r+b", 0) as null:
        for descriptor in set(open_descriptors()).difference(own_descriptors):
            with contextlib.suppress(OSError):  # The descriptor that made the list is closed.
                if descriptor in (1, 2) or _leads_outside(descriptor):
                    os.dup2(null.fileno(), descriptor)
    setattr(logging.Logger, "callHandlers", lambda *_: None)  # noqa: B010
    private, check = _make_shared_memory_private(), task.check

    def check_for_writes(made: Any) -> Any:
        if private and any(map(memory.written_by_start().get, private)):
            # It ends only here, between samples, where it holds no lock that the trainer shares.
            os._exit(WRITES_SHARED_MEMORY)
        return check(made)

    vars(task)["check"] = check_for_writes
    sys.addaudithook(_FileGuard())
    if task.may_read_a_queue:
        _guard_connections()


def _leads_outside(descriptor: int) -> bool:
    """Whether it is a log, a pipe or a connection.

    The pipe that signals this process when its parent dies, which has O_ASYNC, does not count.
    """
    mode, flags = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL)
    is_stream = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
    return (is_stream or flags & os.O_ACCMODE == os.O_WRONLY) and not flags & os.O_ASYNC


def _make_shared_memory_private() -> list[int]:
    """Maps shared memory again as a private copy, and returns those mappings' start addresses.

    A mapping that has no open file becomes read-only instead, and a write to it ends the process
    with the number of SIGSEGV as its status, which is WRITES_SHARED_MEMORY.
    """
    opened, starts = {}, []
    for descriptor in open_descriptors():
        with contextlib.suppress(OSError):  # The descriptor that made the list is closed.
            path = os.readlink(f"/proc/self/fd/{descriptor}")
            opened[os.fstat(descriptor).st_ino, path] = descriptor
    for one in memory.Mappings().shared_memory():
        size = one.end - one.start
        if (one.inode, one.path) in opened:
            shared_memory.map_privately(one.start, size, opened[one.inode, one.path], one.offset)
            starts.append(one.start)
        else:
            libc = ctypes.CDLL(None)
            libc.mprotect(ctypes.c_void_p(one.start), ctypes.c_size_t(size), mmap.PROT_READ)
            libc.signal(signal.SIGSEGV, libc["_exit"])
    return starts


class _FileGuard:
    """An audit hook that ends the process before it uses up a file.

    To use up a file is to move or remove one that was there before this process, or to truncate or
    replace one that this process has read. Removing a .lock file and replacing a .pyc file are
    allowed, since neither holds samples.
    """

    def __init__(self) -> None:
        self._started_at = time.time() - _CLOCK_TICK_S
        self._read: set[str] = set()  # The files of others that this process has read.
        self._made: set[str] = set()

    def __call__(self, event: str, arguments: tuple[Any, ...]) -> None:
        names_a_file = event in ("open", "os.rename", "os.remove") and type(arguments[0]) is not int
        if names_a_file and self._uses_up_a_file(event, arguments):
            os._exit(TAKES_FROM_ITS_SOURCE)

    def _uses_up_a_file(self, event: str, arguments: tuple[Any, ...]) -> bool:
        """Whether an open, rename or removal uses up a file. It notes what is read or made."""
        path = os.path.abspath(os.fsdecode(arguments[0]))
        is_old = path not in self._made and os.path.isfile(path)
        if event == "open":
            return self._truncates_what_it_read(path, arguments[2], is_old)
        # A file that is newer than the probe may have been made by a program that the probe has
        # started.
        is_old = is_old and os.path.getctime(path) < self._started_at
        if event == "os.remove":
            return is_old and not path.endswith(".lock")
        target = os.path.abspath(os.fsdecode(arguments[1]))
        self._made.add(target)
        return is_old or (target in self._read and not target.endswith(".pyc"))

    def _truncates_what_it_read(self, path: str, flags: int, is_old: bool) -> bool:
        """Whether an open() with these flags would empty a file that this process has read.

        It notes the file as read or as made. `is_old` says that it exists and is not this process's
        own.
        """
        if flags & os.O_ACCMODE == os.O_RDONLY:
            if is_old:
                self._read.add(path)
            return False
        if not is_old:
            self._made.add(path)
        return is_old and path in self._read and bool(flags & os.O_TRUNC)


def _guard_connections() -> None:
    """Has the process end before it uses a connection for anything but fetching a file."""
    sys.addaudithook(_check_connect)
    for owner, name in (socket.socket, "send"), (socket.socket, "sendall"), (ssl.SSLSocket, "send"):
        setattr(owner, name, _checking_requests(getattr(owner, name)))
    _forbid_native_connections()


def _calling_packages() -> set[str]:
    """The top packages of all functions on this thread's stack, and the thread's name."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    return {threading.current_thread().name, *(name.partition(".")[0] for name in modules)}


def _check_connect(event: str, _: object) -> None:
    """An audit hook that ends the process if any but a file or web client connects."""
    if event == "socket.connect" and _calling_packages().isdisjoint(_FILE_CLIENTS | _WEB_CLIENTS):
        os._exit(TAKES_FROM_ITS_SOURCE)


def _checking_requests(send: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a socket's `send`, to end the process at an HTTP request that is not for a file."""

    def checked(sock: socket.socket, data: Any, *flags: int) -> Any:
        request = _HTTP_REQUEST.match(data) if isinstance(data, bytes) else None
        if request and not _fetches_a_file(*request.groups()):
            os._exit(TAKES_FROM_ITS_SOURCE)
        return send(sock, data, *flags)

    return checked


def _fetches_a_file(method: bytes, target: bytes) -> bool:
    """Whether an HTTP request looks like one for a file, by its client, method and path."""
    # CONNECT only opens a tunnel through a proxy. The requests inside that are judged in their
    # turn.
    if (callers := _calling_packages()) & _FILE_CLIENTS or method == b"CONNECT":
        return True
    if "botocore" in callers:  # S3's keys need no suffix, and AWS's queues are read by POST.
        return method != b"POST"
    return method in (b"GET", b"HEAD") and bool(_FILE_URL.match(target))


def _forbid_native_connections() -> None:
    """Has the kernel end this process, by SIGSYS, where native code opens a stream socket.

    Audit hooks don't see native code, so this installs a seccomp filter. The filter knows libc's
    socket() by its address in this process, so it spares programs that are started, such as curl.
    It holds for this thread and for those started later. Python's own sockets, which the audit hook
    judges, are therefore made in a thread that was started before.
    """
    earlier, initialize = concurrent.futures.ThreadPoolExecutor(1), socket.socket.__init__
    # An empty job makes the executor start its thread now, before the filter exists.
    earlier.submit(int).result()
    pid = os.getpid()

    def in_the_earlier_thread(*arguments: Any, **named: Any) -> None:
        # A fork of the probe lacks that thread.
        if os.getpid() != pid:
            return initialize(*arguments, **named)
        earlier.submit(initialize, *arguments, **named).result()

    setattr(socket.socket, "__init__", in_the_earlier_thread)  # noqa: B010
    libc = ctypes.CDLL(None)
    high, low = divmod(ctypes.cast(libc.socket, ctypes.c_void_p).value or 0, 1 << 32)
    # Each step is an operation, how many steps to skip if its test holds, how many if it does not,
    # and an operand. The first five allow any system call that is not made from libc's socket().
    # The next three allow any socket but a stream. Of streams, only non-blocking Unix sockets are
    # allowed.
    steps = [
        (_LOAD, 0, 0, _CALLER_HIGH),
        (_IF_EQUAL, 0, 11, high),
        (_LOAD, 0, 0, _CALLER_LOW),
        (_IF_AT_LEAST, 0, 9, low),
        (_IF_AT_LEAST, 8, 0, low + _STUB_BYTES),
        (_LOAD, 0, 0, _TYPE),
        (_AND, 0, 0, 0xF),
        (_IF_EQUAL, 0, 5, socket.SOCK_STREAM),
        (_LOAD, 0, 0, _FAMILY),
        (_IF_EQUAL, 0, 2, socket.AF_UNIX),
        (_LOAD, 0, 0, _TYPE),
        # With such a socket, libc looks up users and hosts.
        (_IF_ANY_BIT, 1, 0, socket.SOCK_NONBLOCK),
        (_RETURN, 0, 0, _KILL),
        (_RETURN, 0, 0, _ALLOW),
    ]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    libc.prctl(_SET_SECCOMP, _FILTER, struct.pack("HP", len(steps), ctypes.addressof(program)))
