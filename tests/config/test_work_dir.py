"""The work directory's own file, and the rules for restarts."""

import json
import os

import pytest

from dsrun import ConfigError
from dsrun.config import workdir
from dsrun.config.service_options import ServiceOptions
from dsrun.process.vitals import Restarts


@pytest.fixture
def stored(tmp_path):
    with workdir.claim(str(tmp_path / "a folder é" / "work")) as record:
        record.ports["coordinator"], record.workers["a:1"] = 7, 0
        record.store()
    return record


def reopened(record):
    with workdir.claim(str(record.path.parent)) as again:
        return again


def test_it_is_private_and_comes_back_as_it_was(stored):
    assert reopened(stored) == stored
    assert [os.stat(p).st_mode & 0o777 for p in (stored.path, stored.path.parent)] == [0o600, 0o700]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_is_the_same(stored, encoding):
    stored.path.write_bytes(stored.path.read_text().replace("\n", " \r\n").encode(encoding))
    assert reopened(stored) == stored


@pytest.mark.parametrize("size", [0, 40])
def test_a_file_that_is_cut_short_is_kept_aside_and_the_key_is_new(stored, caplog, size):
    os.truncate(stored.path, size)
    assert reopened(stored).key != stored.key
    assert "is cut short" in caplog.text
    assert [p.stat().st_size for p in stored.path.parent.glob("*.damaged-*")] == [size]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own: json.dumps({**own, "version": 2}), "newer dsrun"),
        (lambda own: json.dumps({**own, "ports": 3}), "is damaged"),
        (lambda own: json.dumps({**own, "ports": {"coordinator": 99999}}), "is damaged"),
        (lambda own: json.dumps({**own, "ports": {"worker 0": -1}}), "is damaged"),
        (lambda own: json.dumps({"name": "another program's"}), "not written by dsrun"),
        (lambda own: "notes", "not written by dsrun"),
    ],
)
def test_any_other_file_is_refused_and_left_alone(stored, change, message):
    stored.path.write_text(text := change(json.loads(stored.path.read_text())))
    with pytest.raises(ConfigError, match=message):
        reopened(stored)
    assert stored.path.read_text() == text


def test_folders_that_cannot_be_used(stored, monkeypatch):
    monkeypatch.setattr(workdir, "_LOCK_WAIT_S", 0)
    folder = str(stored.path.parent)
    with workdir.claim(folder):
        for path, message in [
            (folder, "Another service is using"),
            (str(stored.path), "it is not a folder"),
            ("gs://bucket/work", "mounted file system"),
        ]:
            with pytest.raises(ConfigError, match=message), workdir.claim(path):
                pass


def test_restarts_back_off_and_a_long_life_is_forgiven():
    restarts = Restarts(9)
    assert [restarts.delay_s(1) for _ in range(8)] == [0, 0.25, 0.5, 1, 2, 4, 8, 10]
    assert [restarts.delay_s(11), restarts.delay_s(11)] == [0, None]
    assert (restarts.delay_s(601), restarts.count) == (0, 10)
    assert Restarts(0).delay_s(601) is None


@pytest.mark.parametrize("fields", [{"max_restarts": -1}, {"idle_timeout_s": 0}])
def test_wrong_options(fields):
    with pytest.raises(ConfigError, match="must be"):
        ServiceOptions(**fields)


def test_a_key_that_was_used_in_plain_text_is_warned_of(tmp_path, caplog):
    def is_warned_of():
        caplog.clear()
        with workdir.claim(str(tmp_path)) as record:
            record.note_use()
            record.store()
        return "may have been seen" in caplog.text

    assert [is_warned_of(), is_warned_of()] == [False, False]
    stored = json.loads((path := tmp_path / "service.json").read_text())
    del stored["encrypt"]  # As an earlier dsrun has left it.
    path.write_text(json.dumps(stored))
    assert [is_warned_of(), is_warned_of()] == [True, True]
