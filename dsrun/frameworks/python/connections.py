"""Ends a stream's probe before it uses a connection that may lead to a queue.

A probe's samples are thrown away, so it may fetch only what can be fetched again: files.
"""

from __future__ import annotations

import concurrent.futures
import ctypes
import os
import re
import socket
import ssl
import struct
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from dsrun.client.loaders.probes import TAKES_FROM_ITS_SOURCE

_FILE_CLIENTS = {"fsspec", "fsspecIO", "huggingface_hub"}  # The second is a thread.
_WEB_CLIENTS = {"http", "urllib3", "httpcore", "httpcore2"}  # Judged by their requests.
_REQUEST = re.compile(rb"([A-Z]+) (\S+) HTTP/")
_FILE = re.compile(rb"(\w+://[^/]+)?/([^?]*/)?[^?/]+\.\w+(\?|$)")

# From linux/bpf_common.h, seccomp.h and prctl.h.
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _AND, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x54, 0x06
_CALLER_LOW, _CALLER_HIGH, _FAMILY, _TYPE = 8, 12, 16, 24
_KILL, _ALLOW = 0x80000000, 0x7FFF0000
_NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER = 38, 22, 2
_STUB_BYTES = 32  # The system call comes this early in libc's socket().


def guard() -> None:
    sys.addaudithook(_check_connect)
    for owner, name in (socket.socket, "send"), (socket.socket, "sendall"), (ssl.SSLSocket, "send"):
        setattr(owner, name, _checking_requests(getattr(owner, name)))
    _forbid_native_connections()


def _callers() -> set[str]:
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    return {threading.current_thread().name, *(name.partition(".")[0] for name in modules)}


def _check_connect(event: str, _: object) -> None:
    if event == "socket.connect" and _callers().isdisjoint(_FILE_CLIENTS | _WEB_CLIENTS):
        os._exit(TAKES_FROM_ITS_SOURCE)


def _checking_requests(send: Callable[..., Any]) -> Callable[..., Any]:
    def checked(sock: socket.socket, data: Any, *flags: int) -> Any:
        request = _REQUEST.match(data) if isinstance(data, bytes) else None
        if request and not _fetches_a_file(*request.groups()):
            os._exit(TAKES_FROM_ITS_SOURCE)
        return send(sock, data, *flags)

    return checked


def _fetches_a_file(method: bytes, target: bytes) -> bool:
    if (callers := _callers()) & _FILE_CLIENTS or method == b"CONNECT":
        return True
    if "botocore" in callers:  # S3's keys need no suffix, and AWS's queues are read by POST.
        return method != b"POST"
    return method in (b"GET", b"HEAD") and bool(_FILE.match(target))


def _forbid_native_connections() -> None:
    """Has the kernel end this process, by SIGSYS, where native code opens a stream socket.

    The filter knows libc's socket() by its address, so it spares programs that are started, such as
    curl. It holds for this thread and later ones, so Python's sockets are made in an earlier one.
    """
    earlier, initialize = concurrent.futures.ThreadPoolExecutor(1), socket.socket.__init__
    earlier.submit(int).result()
    pid = os.getpid()

    def in_the_earlier_thread(*arguments: Any, **named: Any) -> None:
        if os.getpid() != pid:
            return initialize(*arguments, **named)
        earlier.submit(initialize, *arguments, **named).result()

    setattr(socket.socket, "__init__", in_the_earlier_thread)  # noqa: B010
    libc = ctypes.CDLL(None)
    high, low = divmod(ctypes.cast(libc.socket, ctypes.c_void_p).value or 0, 1 << 32)
    steps = [  # A test is followed by how many steps to skip if it holds, and if it does not.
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
        (_IF_ANY_BIT, 1, 0, socket.SOCK_NONBLOCK),  # So libc looks up users and hosts.
        (_RETURN, 0, 0, _KILL),
        (_RETURN, 0, 0, _ALLOW),
    ]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    libc.prctl(_SET_SECCOMP, _FILTER, struct.pack("HP", len(steps), ctypes.addressof(program)))
