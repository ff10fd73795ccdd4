"""Prints what a host has, and which of the launcher's addresses it can reach.

The launcher (`preflight.py`) runs this on each host before a job starts. It sends the source, so
that this also runs beside another release of dsrun, or none. The argument is the *question*, in
JSON: the launcher's version of dsrun, the interfaces that the user has chosen, whether to measure
the link, and the addresses and port at which the launcher answers with a random token.
"""

from __future__ import annotations

import contextlib
import glob
import importlib.metadata
import ipaddress
import json
import os
import platform
import select
import socket
import sys
from typing import Any

MARKER = "dsrun-probe:"  # Sets the answer apart from whatever a login script prints.
# How long to wait for a connection, and for this host's turn to measure its link.
_CALL_S, _TURN_S = 2.0, 10.0
# The names under which TensorFlow is distributed; the first that is installed counts. Its version
# is read from the package's record, since importing it takes seconds.
_TENSORFLOWS = (
    "tensorflow tensorflow-cpu tensorflow-gpu tensorflow-rocm intel-tensorflow tf-nightly"
)


def versions() -> dict[str, str]:
    """The versions of Python, dsrun, TensorFlow and torch on this host."""
    found = {"python": platform.python_version(), "dsrun": "", "tensorflow": ""}
    with contextlib.suppress(ImportError):
        import dsrun

        found["dsrun"] = dsrun.__version__
    for name in reversed(_TENSORFLOWS.split()):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found["tensorflow"] = importlib.metadata.version(name)
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        found["torch"] = importlib.metadata.version("torch")
    return found


def interface_of(address: str) -> tuple[str, str]:
    """The name of the interface that has `address`, and its network."""
    import psutil

    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.address == address:
                return name, str(ipaddress.ip_interface(f"{address}/{entry.netmask}").network)
    raise OSError(f"no interface has {address}")


def has_rdma() -> bool:
    return bool(glob.glob("/sys/class/infiniband/*"))


def can_close_ports() -> bool:
    """Whether the kernel lets this user tie a socket to loopback, which keeps other hosts out."""
    with contextlib.suppress(OSError), socket.socket() as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        return True
    return False


def _call_back(question: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """Try each of the launcher's addresses. Returns this host's interface and network for each that
    works.
    """
    from concurrent.futures import ThreadPoolExecutor

    def call(address: str) -> tuple[str, str] | None:
        target = (address, question["port"])
        with contextlib.suppress(OSError), socket.create_connection(target, _CALL_S) as line:
            # Container bridges have the same address on every host, so ask who answers.
            if line.recv(64).decode(errors="replace") == question["token"]:
                return interface_of(line.getsockname()[0])
        return None

    with ThreadPoolExecutor(32) as pool:
        answers = zip(question["addresses"], pool.map(call, question["addresses"]))
        return {address: answer for address, answer in answers if answer}


def _link_speed(address: str, port: int) -> str:
    """Send bytes to the launcher, and return the speed that it has measured, or "".

    The launcher measures one host at a time. After its token, this asks for a turn with "?", waits
    for one byte in reply, and then sends zeros until the result arrives as text.
    """
    with contextlib.suppress(OSError), socket.create_connection((address, port), _TURN_S) as line:
        line.recv(64)
        line.sendall(b"?")
        line.recv(1)
        while not (ready := select.select([line], [line], [], _TURN_S))[0] and ready[1]:
            line.send(bytes(1 << 16))
        return line.recv(64).decode(errors="replace")
    return ""


def probe(question: dict[str, Any]) -> dict[str, Any]:
    """Answer the launcher's question. A host with another release of dsrun gives only its versions
    and basic facts.
    """
    answer: dict[str, Any] = {**versions(), "rdma": has_rdma()}
    answer |= {"kernel": platform.release(), "closes_ports": can_close_ports()}
    if answer["dsrun"] != question["dsrun"]:
        return answer
    from dsrun.errors import ConfigError
    from dsrun.launch.mpi.installation import NoMpiError, find_mpi
    from dsrun.net import callers, inner_port
    from dsrun.net.network import own_addresses

    # `closes_ports` says that other hosts can be kept off TensorFlow's ports, in either of two
    # ways. `guards_ports` says that this host's other users can be kept off too.
    answer["closes_ports"] |= inner_port.can_guard()
    answer["guards_ports"] = inner_port.can_guard() and callers.can_tell_users()
    with contextlib.suppress(NoMpiError):
        answer["mpi"] = str(find_mpi(os.environ))
    try:
        addresses = [address for _, address in own_addresses(question["interfaces"])]
        answer["addresses"] = ",".join(addresses[:3])
    except ConfigError as error:
        answer["problem"] = str(error)
    answer["reached"] = _call_back(question)
    if question["measures_link"] and answer["reached"]:
        answer["link"] = _link_speed(next(iter(answer["reached"])), question["port"])
    return answer


if __name__ == "__main__":
    print(f"\n{MARKER}{json.dumps(probe(json.loads(sys.argv[1])))}")
