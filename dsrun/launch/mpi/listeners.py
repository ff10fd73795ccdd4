"""Keeps mpiexec's own ports to loopback when the whole job is on one host.

Open MPI and MPICH both listen on every interface, and neither has a setting against it. Linux 5.6
and later lend a process its children's sockets, which can then be tied to the loopback device.
"""

from __future__ import annotations

import ctypes
import ipaddress
import logging
import os
import socket

import psutil

# These system call numbers are the same on every architecture. Python wraps only the first call,
# and not in every build.
_SYS_PIDFD_OPEN = 434
_SYS_PIDFD_GETFD = 438

_log = logging.getLogger("dsrun")


def keep_to_loopback(watchdog_pid: int) -> None:
    """Close mpiexec's listening ports to other hosts, where the kernel allows it.

    mpiexec is the child of a watchdog process, which has the id `watchdog_pid`.
    """
    try:
        for process in psutil.Process(watchdog_pid).children():
            for port in process.net_connections("tcp"):
                listening = port.status == psutil.CONN_LISTEN
                if listening and not ipaddress.ip_address(port.laddr.ip).is_loopback:
                    with _borrow_socket(process.pid, port.fd) as listener:
                        listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    except (OSError, psutil.Error) as error:
        _log.debug("mpiexec's own ports stay open to other hosts: %s", error)


def _borrow_socket(pid: int, descriptor: int) -> socket.socket:
    """A duplicate of another process's socket."""
    handle = _syscall(_SYS_PIDFD_OPEN, pid, 0)
    try:
        return socket.socket(fileno=_syscall(_SYS_PIDFD_GETFD, handle, descriptor, 0))
    finally:
        os.close(handle)


def _syscall(*arguments: int) -> int:
    result = int(ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, arguments)))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
