"""--sync: hosts that lack Python, the packages and the project serve an ordinary user on c."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.cluster.hosts import UID

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def project(cluster):
    """A repository, and beside it a folder of data that it reaches by an ignored link."""
    top = cluster.folder() / "work é"
    files = {"code/settings.py": "SCALE = 2", "code/tracked": "a", "data/label": "cat"}
    files |= {"code/.gitignore": "secret*\n/data\n", "code/secret[1]": "", "code/new/secret": ""}
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)
    shutil.copy(Path(__file__).with_name("synced_program.py"), top / "code/train.py")
    (top / "code/data").symlink_to("../data")
    for path in top, *top.rglob("*"):
        os.lchown(path, UID, UID)
    cluster.c.run("git", "init", cwd=top / "code").check_returncode()
    with cluster.d.bare(top):
        yield top / "code"
    shutil.rmtree(cluster.home / ".cache/dsrun/sync", ignore_errors=True)


def train(cluster, project, framework, hosts="d:2", *options):
    launch = "-H", hosts, "--sync", "--sync-path", "data", "compute", "c.json", *options
    command = "--", sys.executable, "train.py", framework, project / "data"
    names = {"HOSTS": " ".join(re.findall(r"(\w+):", hosts))}
    done = cluster.c.dsrun(*launch, *command, cwd=project, env=names, timeout_s=300)
    assert done.returncode == 0, done.stderr
    assert "warning" not in done.stderr and not (project / "c.json").exists(), done.stderr
    cluster.wait_until_idle()
    return json.loads(re.search("RESULT (.*)", done.stdout)[1]), done.stderr


def copied_mb(log):
    return float(re.search(r"d has its copy: ([\d,.]+) MB", log)[1].replace(",", ""))


def test_without_the_flag_the_error_names_it(cluster, project):
    done = cluster.c.dsrun("-H", "d", "compute", "c.json", cwd=project)
    assert (done.returncode, "--sync" in done.stderr) == (1, True)


def test_too_little_disk_is_said_before_anything_is_copied(cluster, project):
    cluster.d.run("mkdir", "-p", cache := cluster.home / ".cache/dsrun/sync").check_returncode()
    with cluster.d.covering(cache, size="64m"):
        done = cluster.c.dsrun("-H", "d", "--sync", "compute", "c.json", cwd=project)
        assert not [path for path in cluster.d.path(cache).rglob("*") if path.is_file()]
    assert done.returncode == 1
    assert re.search(r"d: .* has 67 MB free, and the copy needs [\d,]+ MB", done.stderr)


@pytest.mark.parametrize(
    ("program", "script", "said"),
    [
        ("uname", 'test "$1" = -n && echo d || echo Linux s390x', "it is Linux s390x"),
        ("getconf", "echo glibc 2.12", "it has glibc 2.12, and this Python and its packages need"),
        ("unshare", "exit 1", "does not let you make a mount namespace"),
    ],
)
def test_an_unfit_host_is_refused(cluster, project, program, script, said):
    with cluster.d.covering("/usr/local/bin"):
        (path := cluster.d.path(f"/usr/local/bin/{program}")).write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        done = cluster.c.dsrun("-H", "d", "--sync", "compute", "c.json", cwd=project)
    assert (done.returncode, said in done.stderr) == (1, True), done.stderr


def test_an_offloaded_program_starts_at_once_and_later_gets_only_its_edits(cluster, project):
    result, log = train(cluster, project, "torch", "d:2", "--offload")
    assert result == ["c", 2, "cat", "a"]
    assert "copying to d: " in log and copied_mb(log) > 100
    cache = cluster.home / ".cache/dsrun/sync"
    (copy,) = cache.glob(f"d/*{project}")
    assert sorted(
        path.name for path in copy.rglob("*") if "cache" not in str(path.relative_to(copy))
    ) == [*(".gitignore", "data", "settings.py", "tracked", "train.py")]
    assert not list(cluster.d.path(project.parents[1]).iterdir())

    (project / "tracked").write_text("b")
    result, log = train(cluster, project, "torch", "d:2", "--offload", "--local-workers", 0)
    assert result == ["d", 2, "cat", "b"] and copied_mb(log) < 1


@pytest.mark.slow
def test_a_tf_data_program_is_served_by_a_bare_host_and_by_this_one(cluster, project):
    (project / "settings.py").write_text("SCALE = 30")
    assert train(cluster, project, "tf", "d:1,c:1")[0][1:3] == [30, "cat"]
