"""Four hosts with sshd and a shared home folder, on a network with the usual traps.

| host | `data`, 10.77.0.N and fd77::N | `storage`, 10.78.0.N | its own name resolves to |
| --- | --- | --- | --- |
| a | eth0 | store0 | 127.0.1.1 |
| b | ens5 | ib0 | nothing |
| c | bond0 | | 127.0.1.1 |
| d | eth0 | | its address |

Each also has a docker0 with the same address, which comes first among its interfaces. The
switches are in a namespace of their own, so no packet can reach the machine's network.
"""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.cluster.hosts import DEBIAN, UID, Host
from tests.support import wait_until

DATA_NETWORK = "10.77.0.0/24"
SSH_PORT = 2222  # Beside 22, and the only one that takes `Cluster.spare_key`.
_LINKS = {
    "a": {"storage": "store0", "data": "eth0"},
    "b": {"storage": "ib0", "data": "ens5"},
    "c": {"data": "bond0"},
    "d": {"data": "eth0"},
}
_OWN_NAME = {"a": "127.0.1.1", "b": None, "c": "127.0.1.1"}


class Cluster:
    """The hosts are `a` to `d`. `home` has the same path on all of them and in the test."""

    def __init__(self, hosts, home):
        self.hosts = hosts
        self.a, self.b, self.c, self.d = hosts
        self.home = home
        self.spare_key = home / "spare key é"

    def folder(self, name="run"):
        """A new shared folder that the user owns."""
        path = tempfile.mkdtemp(prefix=name, dir=self.home)
        os.chown(path, UID, UID)
        return Path(path)

    def add_name(self, name, host):
        for other in self.hosts:
            with other.path("/etc/hosts").open("a") as names:
                names.write(f"{host.address} {name}\n")

    def status(self, config, on=None):
        done = (on or self.a).dsrun("status", config, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def processes(self):
        return {process for host in self.hosts for process in host.processes()}

    def wait_until_idle(self, but=frozenset(), timeout_s=15):
        """Fail unless all of the user's processes end, on every host."""
        wait_until(lambda: self.processes() <= but, timeout_s, lambda: self.processes() - but)


@contextlib.contextmanager
def running_cluster():
    assert os.geteuid() == 0, "Making network namespaces takes root."
    assert (DEBIAN / "root").exists(), "Run .ci/install-cluster first."
    with contextlib.ExitStack() as stack:
        top = Path(tempfile.mkdtemp(prefix="dsrun-cluster-", dir="/tmp"))
        stack.callback(shutil.rmtree, top)
        top.chmod(0o755)
        home = top / "home"
        home.mkdir()
        os.chown(home, UID, UID)

        def boot(name, address):
            return stack.enter_context(contextlib.closing(Host(name, address, home)))

        switch = boot("switch", None)
        _ip(switch, *(f"link add {name} up type bridge" for name in ("data", "storage")))
        cluster = Cluster([boot(name, f"10.77.0.{n}") for n, name in enumerate(_LINKS, 1)], home)
        _make_keys(cluster, top / "host-key")
        for number, host in enumerate(cluster.hosts, 1):
            _plug_in(host, number, switch)
            _write_names(host, cluster.hosts)
            _start_sshd(host, cluster, top / "host-key")
        wait_until(lambda: all(map(_links_are_up, [switch, *cluster.hosts])))
        yield cluster


def _ip(host, *commands):
    host.admin("ip", "-batch", "-", input="\n".join(commands))


def _links_are_up(host):
    links = [link for link in host.path("/sys/class/net").iterdir() if link.name != "lo"]
    return all((link / "operstate").read_text() == "up\n" for link in links)


def _plug_in(host, number, switch):
    _ip(host, "link set lo up", "link add docker0 up type veth peer name container")
    _ip(host, "link set container up", "addr add 172.17.0.1/16 dev docker0")
    for network, interface in _LINKS[host.name].items():
        port = f"{network}-{host.name}"
        ends = [port, "netns", switch.pid, "type", "veth", "peer", interface, "netns", host.pid]
        subprocess.run(["ip", "link", "add", *map(str, ends)], check=True)
        _ip(switch, f"link set {port} master {network} up")
        host.links.append((interface, switch, port))
        addresses = [f"10.78.0.{number}/24"]
        if network == "data":
            addresses = [f"{host.address}/24", f"fd77::{number}/64 nodad"]
        _ip(host, *(f"addr add {address} dev {interface}" for address in addresses))
        _ip(host, f"link set {interface} up")


def _write_names(host, hosts):
    addresses = {other.name: other.address for other in hosts}
    addresses[host.name] = _OWN_NAME.get(host.name, host.address)
    lines = [f"{address} {name}\n" for name, address in addresses.items() if address]
    host.path("/etc/hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))


def _make_keys(cluster, host_key):
    keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f"]
    cluster.a.admin(*keygen, host_key)
    cluster.a.run("mkdir", "-m", "700", ".ssh").check_returncode()
    for path in (".ssh/id_ed25519", cluster.spare_key):
        cluster.a.run(*keygen, path).check_returncode()


def _start_sshd(host, cluster, host_key):
    host.path("/run/sshd.conf").write_text(
        f"HostKey {host_key}\nPort 22\nPort {SSH_PORT}\nAuthorizedKeysFile .ssh/id_ed25519.pub\n"
        f'Match LocalPort {SSH_PORT}\nAuthorizedKeysFile "{cluster.spare_key}.pub"\n'
    )
    host.admin("/usr/sbin/sshd", "-f", "/run/sshd.conf")
    wait_until(host.path("/run/sshd.pid").exists)
