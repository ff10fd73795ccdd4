import concurrent.futures
import contextlib
import dataclasses
import errno
import fcntl
import os
import subprocess
import sys

import filelock
import psutil
import pytest

from dsrun import ConfigError, TfDataServiceConfig
from dsrun.config import ownership, workdir
from dsrun.config.ownership import LockFile
from tests.config.test_config import HOROVODS
from tests.support.coordinators import answering, dead_config


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(ownership, "_LOCK_WAIT_S", 0.05)
    return tmp_path / "c.json"


@pytest.fixture
def dead():
    with dead_config() as config:
        yield config


def test_a_second_service_is_told_the_first_even_before_it_is_ready(path, dead):
    link = path.with_name("link.json")
    link.symlink_to(path)
    with ownership.claim(path, dead.service_id):
        for spelling in (path, link, path):
            with pytest.raises(ConfigError, match=rf"{dead.service_id} \(pid {os.getpid()} on "):
                ownership.check_target(spelling)
        ownership.publish(path, dead)
        assert TfDataServiceConfig.read(link) == dead  # Readers take no lock.
    assert os.listdir(path.parent) == [link.name]
    ownership.check_target(path)


def test_a_lock_is_filelocks_own(path):
    lock_path = ownership.beside(path, "lock")
    with ownership.claim(path, "first"), pytest.raises(filelock.Timeout):
        filelock.FileLock(lock_path).acquire(0)
    with filelock.FileLock(lock_path), pytest.raises(ConfigError, match="already in use"):
        ownership.check_target(path)


def test_one_holds_a_lock_at_a_time_although_each_removes_its_file(path):
    holders = []

    def take_turns(number):
        for _ in range(30):
            with contextlib.closing(LockFile(path, 60)) as lock:
                holders.append(number)
                assert lock.is_held()  # Which lets the other threads run.
                assert holders == [number]
                holders.clear()
                path.unlink()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(take_turns, range(4)))
    assert [file for file in psutil.Process().open_files() if str(path) in file.path] == []


def test_a_link_in_the_locks_place_is_not_followed(path):
    (other := path.with_name("other")).write_text("notes")
    ownership.beside(path, "lock").symlink_to(other)
    with pytest.raises(ConfigError, match="Can't lock"):
        ownership.check_target(path)
    assert other.read_text() == "notes"


def test_a_live_service_keeps_its_path_where_the_lock_does_not_hold(path):
    with answering() as live:
        live.write(path)
        with pytest.raises(ConfigError, match=f"in use by the service {live.service_id}"):
            ownership.check_target(path)
    assert TfDataServiceConfig.read(path) == live


def test_old_configs_are_replaced(path, dead):
    for write in (lambda: dead.write(path), lambda: path.write_bytes(HOROVODS)):
        write()
        ownership.check_target(path)
        assert os.listdir(path.parent) == [path.name]
        with ownership.claim(path, "new"):
            assert not path.exists()


@pytest.mark.parametrize(
    "content",
    [b"", b"notes", b'{"version": 1, "key": "a"}', b'{"version', b"x" * 2_000_000],
    ids=["empty", "text", "other JSON", "cut short", "huge"],
)
def test_other_files_are_never_overwritten(path, dead, content):
    with ownership.claim(path, dead.service_id):
        path.write_bytes(content)
        with pytest.raises(ConfigError, match="will not overwrite"):
            ownership.publish(path, dead)
    with pytest.raises(ConfigError, match="will not overwrite"), ownership.claim(path, "new"):
        pass
    assert path.read_bytes() == content
    assert os.listdir(path.parent) == [path.name]


def test_paths_where_no_file_can_go(tmp_path):
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    for name, message in [
        ("gone/c.json", "the folder .*gone does not exist"),
        ("file/c.json", "file is not a folder"),
        (".", "is a folder"),
        ("pipe", "pipe or socket"),
    ]:
        with pytest.raises(ConfigError, match=message):
            ownership.check_target(tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == ["file", "pipe"]


# Root may write anywhere, so this child gives up all its capabilities first.
UNPRIVILEGED = """
import ctypes, sys
from dsrun.config import ownership
assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
ownership.check_target(sys.argv[1])
"""


def test_a_read_only_folder(path):
    path.parent.chmod(0o555)
    child = subprocess.run(
        [sys.executable, "-c", UNPRIVILEGED, path], capture_output=True, text=True
    )
    path.parent.chmod(0o755)
    assert f"the folder {path.parent} is read-only" in child.stderr


def test_clearing_up_after_a_kill_spares_a_successor(path, dead):
    with ownership.claim(path, "next"):
        ownership.publish(path, dataclasses.replace(dead, service_id="next"))
        before = sorted(os.listdir(path.parent))
        ownership.remove_if_owned(path, dead.service_id)
        assert sorted(os.listdir(path.parent)) == before
    dead.write(path)
    for purpose in ("lock", "owner"):
        ownership.beside(path, purpose).touch()
    ownership.remove_if_owned(path, dead.service_id)
    assert os.listdir(path.parent) == []


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS, 524])
def test_a_file_system_without_locks(path, dead, monkeypatch, caplog, code):
    def refuse(*_):
        raise OSError(code, "no locks here")

    monkeypatch.setattr(fcntl, "flock", refuse)
    work = path.with_name("work")
    work.mkdir()
    for marker in (
        ownership.beside(path, "lock"),
        work / "service.lock",
    ):  # As a lost host left them.
        marker.write_text("4711\nanother-host\n")
    with ownership.claim(path, dead.service_id), workdir.claim(str(work)) as record:
        ownership.publish(path, dead)
        record.store()
    assert (os.listdir(path.parent), (work / "service.json").exists()) == (["work"], True)
    assert "has no file locks" in caplog.text


def test_a_coordinator_that_was_replaced_touches_nothing(path, dead):
    successor, work = dataclasses.replace(dead, service_id="next"), str(path.with_name("work"))
    with contextlib.ExitStack() as former:
        former.enter_context(ownership.claim(path, dead.service_id))
        old_record = former.enter_context(workdir.claim(work))
        ownership.publish(path, dead)
        with ownership.take_over(path, "next"), workdir.claim(work, by_force=True) as record:
            assert TfDataServiceConfig.read(path) == dead
            ownership.publish(path, successor)
            record.store()
            before = {file: file.read_bytes() for file in path.parent.rglob("*") if file.is_file()}
            with pytest.raises(ConfigError, match="in use by the service next"):
                ownership.publish(path, dead)
            old_record.store()
            former.close()
            assert before == {
                file: file.read_bytes() for file in path.parent.rglob("*") if file.is_file()
            }
            with pytest.raises(ConfigError, match="in use by the service next"):
                ownership.check_target(path)
    assert os.listdir(path.parent) == ["work"]
