"""Debian's Slurm on the test hosts: the controller on c, and the nodes n1 and n2 on a and b."""

import contextlib
import os

from tests.support import wait_until

_SETTINGS = """\
ClusterName=test
SlurmctldHost=c(10.77.0.3)
SlurmUser=root
StateSaveLocation=/run/slurm
SlurmdSpoolDir=/tmp/slurmd
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,bf_interval=1
SlurmdParameters=config_overrides
MailProg=/bin/true
GresTypes=gpu
NodeName=n1 NodeHostname=a NodeAddr=10.77.0.1 CPUs=2 Gres=gpu:2
NodeName=n2 NodeHostname=b NodeAddr=10.77.0.2 CPUs=2 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@contextlib.contextmanager
def running_slurm(cluster):
    key = os.urandom(128)
    with contextlib.ExitStack() as stack:

        def daemon(host, *argv):
            return stack.enter_context(host.start(*argv, root=True, cwd="/"))

        for host in (cluster.a, cluster.b, cluster.c):
            host.admin("mkdir", "-p", "/run/munge", "/run/slurm", "/etc/slurm", "/tmp/slurmd")
            host.path("/etc/slurm/slurm.conf").write_text(_SETTINGS)
            host.path("/etc/slurm/gres.conf").write_text("Name=gpu File=/dev/null,/dev/zero\n")
            # No plug-in here uses cgroups, but left to itself slurmd insists on finding them.
            host.path("/etc/slurm/cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
            host.path("/run/munge/key").write_bytes(key)
            host.path("/run/munge/key").chmod(0o600)
            files = ["--key-file=/run/munge/key", "--seed-file=/run/munge/seed"]
            munge = daemon(host, "munged", "--foreground", *files)
            munge.wait_for(host.path("/run/munge/munge.socket.2").exists)
        daemons = [daemon(cluster.c, "slurmctld", "-D")]
        daemons += [daemon(cluster.a, "slurmd", "-D", "-N", "n1")]
        daemons += [daemon(cluster.b, "slurmd", "-D", "-N", "n2")]
        wait_until(
            lambda: cluster.c.run("sinfo", "-h", "-o", "%D %t").stdout.split() == ["2", "idle"],
            30,
            lambda: "\n".join(each.log() for each in daemons),
        )
        yield
