"""One test host: its own network, name, processes and /tmp, and commands run on it as a user."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support import RunningService, is_running, started, wait_until
from tests.support.processes import kill_together

ROOT = Path(__file__).parents[2]
DEBIAN = ROOT / ".venv-debian"
PYTHONS = {
    "openmpi": Path(sys.executable),
    "debian": DEBIAN / "bin" / "python",
    "mpich": ROOT / ".venv-mpich" / "bin" / "python",
    "intel": ROOT / ".venv-intel" / "bin" / "python",
}
USER, UID = "tester", 47000


class Host:
    def __init__(self, name, address, home):
        self.name, self.address, self.home = name, address, home
        self.links = []  # Each cable: its interface here, the switch, and its port there.
        folders = {str(path) for path in (ROOT, home.parent, sys.prefix, sys.base_prefix)}
        settings = {"name": name, "folders": list(folders), "addition": str(DEBIAN / "root")}
        settings |= {"user": USER, "uid": UID, "home": str(home)}
        self._unshare = subprocess.Popen(
            [
                *("unshare", "--net", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"),
                *(sys.executable, Path(__file__).with_name("boot.py"), json.dumps(settings)),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._unshare.stdout.readline() == b"up\n", f"Host {name} did not boot."
        self.pid = psutil.Process(self._unshare.pid).children()[0].pid

    def close(self):
        self._unshare.communicate(timeout=30)

    def path(self, path):
        """Where the test sees a file of this host."""
        return Path(f"/proc/{self.pid}/root{path}")

    def argv(self, *argv, root=False, cwd=None, uid=UID):
        user = [] if root else ["--setuid", uid, "--setgid", uid]
        namespaces = ["--net", "--uts", "--ipc", "--pid", "--mount"]
        enter = ["nsenter", "--target", self.pid, *namespaces, *user, f"--wdns={cwd or self.home}"]
        return [str(word) for word in (*enter, *argv)]

    def environ(self, variables=None):
        path = "/usr/bin:/bin:/usr/sbin:/sbin"
        login = {"PATH": path, "HOME": str(self.home), "USER": USER, "LANG": "C.UTF-8"}
        # Older OpenBLAS builds need these on some processors.
        blas = {name: value for name, value in os.environ.items() if name.startswith("OPENBLAS_")}
        # The hosts run this checkout, whichever one the environments have installed.
        return {**login, **blas, "PYTHONPATH": str(ROOT), **(variables or {})}

    def run(self, *argv, env=None, input="", timeout_s=120, **where):
        """Run a command to its end: as the ordinary user, or with `root=True`."""
        return subprocess.run(
            self.argv(*argv, **where),
            env=self.environ(env),
            input=input,
            capture_output=True,
            text=True,
            timeout=timeout_s,
        )

    def admin(self, *argv, input=""):
        done = self.run(*argv, input=input, root=True)
        assert done.returncode == 0, f"{argv} on {self.name}: {done.stderr}"
        return done.stdout

    def dsrun(self, *args, mpi="openmpi", **options):
        return self.run(PYTHONS[mpi], "-m", "dsrun", *args, **options)

    def start(self, *argv, config="", env=None, **where):
        """Run a command in the background. `config` is the file that it is going to write."""
        return started(self.argv(*argv, **where), config, Program, env=self.environ(env))

    def start_dsrun(self, *args, mpi="openmpi", **options):
        return self.start(PYTHONS[mpi], "-m", "dsrun", *args, **options)

    def processes(self):
        """The ordinary user's live processes on this host."""
        own = os.readlink(f"/proc/{self.pid}/ns/pid")
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.uids().real == UID and os.readlink(f"/proc/{process.pid}/ns/pid") == own:
                    found.append(process)
        return [process for process in found if is_running(process)]

    def kill_all(self):
        kill_together(self.processes)

    @contextlib.contextmanager
    def covering(self, *folders, size="1g"):
        """Each is empty on this host meanwhile."""
        with contextlib.ExitStack() as stack:
            for folder in sorted(set(folders), key=lambda folder: -len(str(folder))):
                self.admin("mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder)
                stack.callback(self.admin, "umount", "--lazy", folder)
            yield

    def bare(self, *folders):
        """Without these, the checkout, its environment and the interpreter, or even their names."""
        hidden = [Path(path).resolve() for path in (ROOT, sys.prefix, sys.base_prefix, *folders)]
        holders = [
            one if one.parent in (self.home, *self.home.parents) else one.parent for one in hidden
        ]
        return self.covering(*holders)

    @contextlib.contextmanager
    def cut_off(self):
        """Packets to and from this host vanish: nobody gets a reset, or any other sign."""
        for _, switch, port in self.links:
            switch.admin("bridge", "link", "set", "dev", port, "state", "0")
        try:
            yield
        finally:
            for _, switch, port in self.links:
                switch.admin("bridge", "link", "set", "dev", port, "state", "3")

    @contextlib.contextmanager
    def shaped(self, bits_per_s, delay_s=0.0):
        """Limit each link, in both directions. A delay, each way, needs a kernel with netem."""
        rate = f"{int(bits_per_s)}bit"
        if delay_s:
            queue = ["netem", "rate", rate, "delay", f"{delay_s * 1e6:.0f}us", "limit", 100_000]
        else:
            # The bucket must hold a timer tick's worth, and one of the kernel's 64 KiB segments.
            burst_bytes = max(int(bits_per_s / 8 * 0.004), 1 << 17)
            queue = ["tbf", "rate", rate, "burst", burst_bytes, "latency", "50ms"]
        with contextlib.ExitStack() as stack:
            for interface, switch, port in self.links:
                for host, device in ((self, interface), (switch, port)):
                    host.admin("tc", "qdisc", "add", "dev", device, "root", *queue)
                    stack.callback(host.admin, "tc", "qdisc", "del", "dev", device, "root")
            yield

    @contextlib.contextmanager
    def _filtering(self, table, rule):
        """One of nft's rules, for the packets that come in."""
        chain = f"chain input {{ type filter hook input priority 0; {rule}; }}"
        self.admin("nft", "-f", "-", input=f"table inet {table} {{\n{chain}\n}}\n")
        try:
            yield
        finally:
            self.admin("nft", "delete", "table", "inet", table)

    def refusing(self, other):
        """A firewall that turns away new connections from `other`."""
        rule = f"ip saddr {other.address} tcp flags & (syn | ack) == syn reject with tcp reset"
        return self._filtering(other.name, rule)

    @contextlib.contextmanager
    def changing_one_packet(self, match):
        """Overwrite 4 bytes of the first packet that comes in and fits `match`, in nft's words."""
        rule = f"{match} limit rate 1/day burst 1 packets counter @th,640,32 set 0x55555555"
        with self._filtering("noise", rule):
            yield
            assert "counter packets 1 " in self.admin("nft", "list", "table", "inet", "noise")


class Program(RunningService):
    """`process` is nsenter, which stays outside the host and ends as its child does."""

    def wait_for(self, condition, timeout_s=120):
        def holds():
            running = self.process.poll() is None
            value = condition()
            assert value or running, f"The program ended:\n{self.log()}"
            return value

        return wait_until(holds, timeout_s, self.log)

    def wait_ready(self):
        # The test's own process is on none of the hosts' networks, so it can't ask the service.
        self.wait_for(self.path.exists)
        return self

    def wait(self, timeout_s=120):
        self.wait_for(lambda: self.process.poll() is not None, timeout_s)
        return self.process.returncode

    def send_signal(self, number):
        psutil.Process(self.process.pid).children()[0].send_signal(number)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)  # nsenter stops with its child, and wakes it.

    def end(self):
        self.processes()
        self.resume()
        if self.process.poll() is None:
            with contextlib.suppress(psutil.Error, IndexError, subprocess.TimeoutExpired):
                self.send_signal(signal.SIGTERM)
                self.process.wait(20)
        super().end()
