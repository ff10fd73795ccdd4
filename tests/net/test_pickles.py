import importlib
import os
import socket
import subprocess
import sys
import threading

import cloudpickle
import pytest

from dsrun.config import roles
from dsrun.errors import ConfigError, PipelineError
from dsrun.net import authentication, pickles

KEY = b"k" * 32
CALL = "import sys; from dsrun.net.pickles import *; f = loads(sys.stdin.buffer.read(), %r); "


def elsewhere(data, code="print(f())"):
    """Runs `code` in a process that can't import the test's modules."""
    command = [sys.executable, "-c", CALL % KEY + code]
    return subprocess.run(command, input=data, capture_output=True, cwd="/", timeout=60)


@pytest.fixture
def imported(tmp_path, monkeypatch):
    before = set(sys.modules)

    def write_and_import(name, files):
        for path, text in files.items():
            (tmp_path / path).parent.mkdir(exist_ok=True)
            (tmp_path / path).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module(name)

    yield write_and_import
    for name in set(sys.modules) - before:
        if name.startswith("mine"):
            del sys.modules[name]


def test_a_script_and_the_modules_beside_it_travel_by_value(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/base.py").write_text("import ring\nclass Base:\n  n = 40")
    (tmp_path / "ring.py").write_text(
        "import functools, parts.base\n@functools.cache\ndef two(): return 2"
    )
    (tmp_path / "train.py").write_text(
        "import sys, ring\nfrom parts.base import Base\nfrom dsrun.net import pickles\n"
        "class Answer(Base):\n  def __call__(self): return self.n + ring.two()\n"
        f"sys.stdout.buffer.write(pickles.dumps(Answer(), {KEY!r}))\n"
        "assert not {'tensorflow', 'torch'} & set(sys.modules)"
    )
    data = subprocess.check_output([sys.executable, tmp_path / "train.py"], timeout=60)
    assert elsewhere(data).stdout == b"42\n"


def test_the_registry_is_left_as_it_was(imported):
    mine = imported("mine", {"mine.py": "import mine2\ndef f(): return mine2", "mine2.py": ""})
    cloudpickle.register_pickle_by_value(mine.mine2)
    try:
        pickles.dumps(mine.f, KEY)
        with pytest.raises(PipelineError):
            pickles.dumps([mine.f, threading.Lock()], KEY)
        assert cloudpickle.list_registry_pickle_by_value() == {"mine2"}
    finally:
        cloudpickle.unregister_pickle_by_value(mine.mine2)


@pytest.mark.parametrize("installed", [roles.from_environment, os.path.join, pytest.approx])
def test_installed_code_and_dsrun_travel_by_name(installed):
    assert pickles.loads(pickles.dumps(installed, KEY), KEY) is installed


@pytest.mark.parametrize("other", ["mine/fast.so", "mine-1.0.dist-info/RECORD"])
def test_a_missing_package_that_cannot_travel_is_named_with_the_host(imported, other):
    mine = imported("mine", {"mine/__init__.py": "def f(): return 1", other: ""})
    said = elsewhere(pickles.dumps(mine.f, KEY)).stderr.decode()
    assert f"PipelineError: Host {socket.gethostname()} has no module 'mine'" in said


def test_a_class_that_comes_home_keeps_its_methods(imported):
    mine = imported("mine", {"mine.py": "N = 1\nclass Row:\n  def n(self): return N"})
    reply = elsewhere(
        pickles.dumps(mine.Row, KEY), f"sys.stdout.buffer.write(dumps(f(), {KEY!r}))"
    ).stdout
    row = pickles.loads(reply, KEY)
    mine.N = 2
    assert type(row) is mine.Row
    assert row.n() == 2


def test_a_traceback_names_the_file_and_the_line(imported):
    mine = imported("mine", {"mine.py": "def f():\n  return 1 / 0"})
    assert f'"{mine.__file__}", line 2' in elsewhere(pickles.dumps(mine.f, KEY)).stderr.decode()


def test_what_cannot_be_pickled_is_named():
    class Reader:
        def __init__(self):
            self.guard = threading.Lock()

    with pytest.raises(PipelineError, match=r"Reader .*_thread.lock named 'guard'.*first use"):
        pickles.dumps(Reader(), KEY)


def test_nothing_is_unpickled_without_the_right_signature(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    data = pickles.dumps(MakesFolder(), KEY)
    for bad, key in [(data, b"other"), (data + b".", KEY), (data[:20], KEY), (b"", KEY)]:
        with pytest.raises(PipelineError, match="not signed"):
            pickles.loads(bad, key)
    assert not (tmp_path / "made").exists()
    pickles.loads(bytearray(data), KEY)
    assert (tmp_path / "made").exists()


def test_another_python_is_named_with_the_host(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pickles, "_PYTHON", bytes([3, 7]))
        data = pickles.dumps(1, KEY)
    with pytest.raises(PipelineError, match=rf"{socket.gethostname()} runs .* from Python 3\.7"):
        pickles.loads(data, KEY)


@pytest.mark.parametrize("call", [pickles.dumps, pickles.loads])
def test_the_stand_in_key_is_refused(call):
    with pytest.raises(ConfigError, match="Set DSRUN_KEY"):
        call(b"", authentication.NO_KEY)
