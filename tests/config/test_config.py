import codecs
import dataclasses
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from dsrun import ConfigError, TfDataServiceConfig
from dsrun.config import configfile
from dsrun.config.discovery import resolve_config

SAMPLE = Path(__file__).parent / "samples" / "config-v1.json"
TEXT = SAMPLE.read_text()
CONFIG = TfDataServiceConfig(
    dispatchers=1,
    workers_per_dispatcher=2,
    dispatcher_side="compute",
    addresses={"lo": [("127.0.0.1", 42737)]},
    key=bytes(range(32)),
    timeout=60,
    service_id="6db33f384606",
    dispatcher_addresses=["grpc://127.0.0.1:34801"],
)


def changed(*without, **fields):
    document = {**json.loads(TEXT), **fields}
    return json.dumps({k: v for k, v in document.items() if k not in without}).encode()


HOROVODS = changed("version", "service_id", "dispatcher_addresses")


def test_version_1_is_read_and_then_written_as_version_2(tmp_path):
    assert TfDataServiceConfig.read(SAMPLE) == CONFIG
    CONFIG.write(tmp_path / "c.json")
    assert json.loads((tmp_path / "c.json").read_text()) == json.loads(TEXT) | {"version": 2}


def test_version_2_is_an_encrypted_services_and_release_1_refuses_it():
    sample = SAMPLE.with_name("config-v2.json")
    encrypted = dataclasses.replace(CONFIG, encrypt=True)
    assert TfDataServiceConfig.read(sample) == encrypted
    assert encrypted.to_dict() == json.loads(sample.read_text())
    with pytest.raises(ConfigError, match="comes from a newer dsrun"):
        configfile.check_version(encrypted.to_dict(), "It", newest=1)


@pytest.mark.parametrize("wait", [False, True])
def test_round_trip_with_no_service(tmp_path, wait):
    config = TfDataServiceConfig(2, 4, "training", {"eth0": (("a", 1), ["b", 2])}, b"\0\xff", 1.5)
    path = tmp_path / "a b;$(é).json"
    config.write(str(path))
    assert TfDataServiceConfig.read(path, wait, timeout=1) == config
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("umask", [0o000, 0o277])
def test_the_file_is_private_whatever_was_there(tmp_path, umask):
    path = tmp_path / "c.json"
    path.write_text(TEXT)
    path.chmod(0o666)
    previous = os.umask(umask)
    try:
        CONFIG.write(path)
    finally:
        os.umask(previous)
    assert path.stat().st_mode & 0o777 == 0o600


def test_frozen_picklable_and_discreet():
    assert pickle.loads(pickle.dumps(CONFIG)) == CONFIG
    assert TfDataServiceConfig.from_dict(CONFIG.to_dict()) == CONFIG
    assert "key" not in repr(CONFIG)
    with pytest.raises(dataclasses.FrozenInstanceError):
        CONFIG.timeout = 1


def test_a_config_is_a_config_a_path_or_the_variable(monkeypatch):
    monkeypatch.delenv("DSRUN_CONFIG", raising=False)
    with pytest.raises(ConfigError, match="DSRUN_CONFIG is not set"):
        resolve_config(None)
    with pytest.raises(ConfigError, match=r"not a builtins\.int"):
        resolve_config(0)
    monkeypatch.setenv("DSRUN_CONFIG", str(SAMPLE))
    assert [resolve_config(c) for c in (CONFIG, SAMPLE, str(SAMPLE), None)] == [CONFIG] * 4


SAVED = {
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "PowerShell": codecs.BOM_UTF16_LE + TEXT.replace("\n", "\r\n").encode("utf-16-le"),
    "UTF-16 big-endian": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "UTF-16 unmarked": TEXT.encode("utf-16-le"),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "CR": TEXT.replace("\n", "\r").encode(),
    "spaces around lines": ("\n \t" + TEXT.replace("\n", " \t\n ") + "\u00a0\n").encode(),
    "spaces in quotes": TEXT.replace(': "', ': " ').replace('",', ' ",').encode(),
    "unknown keys": changed(later={"a": 1}),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(tmp_path, form):
    (tmp_path / "c.json").write_bytes(SAVED[form])
    assert TfDataServiceConfig.read(tmp_path / "c.json") == CONFIG


BAD = {
    "is empty": b"",
    "is empty. Remove": codecs.BOM_UTF8 + b" \r\n",
    "too large to be a config: 2,000,000 bytes": b" " * 2_000_000,
    "Horovod's own": HOROVODS,
    "newer dsrun: its format is version 3": changed("addresses", version=3),
    "has no version": changed("version"),
    "version '1'": changed(version="1"),
    "not JSON .* line 1, column 1": b"a:4\nb:4\n",
    "not JSON .* line 3": TEXT.replace('"version": 1,', '"version": 1').encode(),
    "it is not JSON": bytes(range(256)),
    "too deeply nested": b"[" * 500_000,
    "holds JSON, but is not a dsrun config": b'{"name": "a package", "version": 7}',
    "holds JSON, but": b"[1]",
    "lacks addresses, key": changed("addresses", "key"),
    "key must be .* hexadecimal": changed(key="secret"),
    "dispatchers must be a whole number, 1 or more, not 0": changed(dispatchers=0),
    "timeout must be .* not nan": changed(timeout=float("nan")),
    "dispatcher_side must be": changed(dispatcher_side="left"),
    "addresses must map": changed(addresses={"lo": [["127.0.0.1", 70000]]}),
    "dispatcher_addresses must be a list": changed(dispatcher_addresses="grpc://a:1"),
}


@pytest.mark.parametrize("wait", [False, True])
@pytest.mark.parametrize("message", BAD)
def test_each_bad_file_has_its_message(tmp_path, message, wait):
    path = tmp_path / "c.json"
    path.write_bytes(BAD[message])
    with pytest.raises(ConfigError, match=message) as raised:
        TfDataServiceConfig.read(path, wait, timeout=0)
    assert str(path) in str(raised.value)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_cut_anywhere_is_called_cut_short(tmp_path, encoding):
    path, whole = tmp_path / "c.json", TEXT.strip().encode(encoding)
    for length in range(4, len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ConfigError, match=f"cut short after {length} bytes"):
            TfDataServiceConfig.read(path)


def test_paths_that_hold_no_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in [
        ("c.json", "no service is running"),
        ("gone/c.json", "The folder .*gone does not exist"),
        (".", "is a folder"),
        ("pipe", "pipe or socket"),
    ]:
        with pytest.raises(ConfigError, match=message):
            TfDataServiceConfig.read(tmp_path / name)
    with pytest.raises(FileNotFoundError):
        TfDataServiceConfig.read(tmp_path / "c.json")


def test_a_failed_write_leaves_nothing(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(ConfigError, match="it is a folder"):
        CONFIG.write(tmp_path / "folder")
    with pytest.raises(ConfigError, match="gone does not exist"):
        CONFIG.write(tmp_path / "gone" / "c.json")
    assert os.listdir(tmp_path) == ["folder"]


WRITER = """
import sys
from dsrun import TfDataServiceConfig
for n in range(1, 301):
    config = TfDataServiceConfig(n, n, "compute", {}, bytes([n % 256]) * 100_000)
    config.write(sys.argv[1])
    if n % 50 == 1:
        input()
"""


def test_a_reader_racing_a_writer_never_sees_a_part(tmp_path):
    path, seen = tmp_path / "c.json", set()
    with subprocess.Popen([sys.executable, "-c", WRITER, path], stdin=subprocess.PIPE) as writer:
        try:
            TfDataServiceConfig.read(path, True, timeout=30)
            while writer.poll() is None:
                config = TfDataServiceConfig.read(path)
                n = config.dispatchers
                assert config.key == bytes([n % 256]) * 100_000
                # The writer stops now and then for the reader, so the two must overlap.
                if n % 50 == 1 and n not in seen:
                    os.write(writer.stdin.fileno(), b"\n")
                seen.add(n)
        finally:
            writer.kill()
    assert writer.returncode == 0
    assert seen >= set(range(1, 301, 50))
