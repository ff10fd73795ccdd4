import importlib
import os
import pickle
import socket
import subprocess
import sys

import pytest

from dsrun.config import roles
from dsrun.errors import ConfigError, PipelineError
from dsrun.frameworks.python.inheritance import pickling
from dsrun.net import authentication, pickles

KEY = b"k" * 32
CALL = "import sys; from dsrun.net.pickles import *; f = loads(sys.stdin.buffer.read(), %r)[0]; "


def dumps(obj, key):
    contents = pickling.Contents(obj, None, lambda _: NotImplemented)
    return pickling.dumps(lambda: contents, key, "it").data


def loads(data, key):
    return pickles.loads(data, key)[0]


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
        "import sys, ring\nfrom parts.base import Base\n"
        "from dsrun.frameworks.python.inheritance import pickling\n"
        "class Answer(Base):\n  def __call__(self): return self.n + ring.two()\n"
        "contents = pickling.Contents(Answer(), None, lambda _: NotImplemented)\n"
        f"sys.stdout.buffer.write(pickling.dumps(lambda: contents, {KEY!r}, 'it').data)\n"
        "assert not {'tensorflow', 'torch'} & set(sys.modules)"
    )
    data = subprocess.check_output([sys.executable, tmp_path / "train.py"], timeout=60)
    assert elsewhere(data).stdout == b"42\n"


PROGRAM = """
import abc, dataclasses, enum, functools, threading, typing

class Label(enum.Enum):
    ROAD = 7, 0
    CAR = 26, 13
    AUTO = 26, 13
    def __init__(self, raw, trained): self.trained = trained

class Mode(str, enum.Enum):
    FAST = "fast"

class Base(abc.ABC, typing.Generic[typing.TypeVar("T")]):
    known = []
    def __init_subclass__(cls, *, title): Base.known.append(title)
    @abc.abstractmethod
    def size(self): ...

@dataclasses.dataclass
class Data(Base, title="data"):
    rows: list = dataclasses.field(default_factory=list)
    guard = threading.Lock()
    @functools.cached_property
    def table(self): return {Label.CAR: 1}
    def size(self): return len(self.rows)

class Slotted(typing.NamedTuple):
    x: int

def counter():
    count = 0
    def add():
        nonlocal count
        count += 1
    return add, lambda: count

add, read = counter()
unsendable = (n for n in ())

def look():
    add()
    data = dataclasses.replace(Data(), rows=[1])
    return [Label.AUTO.trained, Label((26, 13)).name, Mode("fast") == "fast", Base.known, read(),
            data.table[Label.CAR], data.size(), data.guard.locked(), Slotted(1)._replace(x=2)]

def swallow():
    try:
        return next(unsendable, 1)
    except Exception:
        return "a default"
"""


def test_classes_enums_and_closures_are_as_in_a_fork(imported):
    mine = imported("mine", {"mine.py": PROGRAM})
    assert elsewhere(dumps(mine.look, KEY)).stdout.decode() == f"{mine.look()}\n"


@pytest.mark.parametrize(
    "use, message",
    [
        (
            "f()",
            "mine.unsendable was left in the trainer: pickling stopped at a builtins.generator",
        ),
        ("import mine; mine.Data()", "mine.Data was left in the trainer: no code"),
        ("import mine2", "The module mine2 was left in the trainer"),
    ],
)
def test_what_was_left_behind_is_an_error_even_if_that_is_caught(imported, use, message):
    imported("mine2", {"mine2.py": ""})
    data = dumps(imported("mine", {"mine.py": PROGRAM}).swallow, KEY)
    check = "from dsrun.frameworks.python.inheritance.rebuilding import *; raise_if_used()"
    assert message in elsewhere(data, f"{use}; {check}").stderr.decode()


def test_a_long_chain_of_functions_travels(imported):
    text = "".join(f"def f{n}(): return f{n + 1}\n" for n in range(2000)) + "f2000 = 7"
    data = dumps(imported("mine", {"mine.py": text}).f0, KEY)
    assert elsewhere(data, "exec('while callable(f): f = f()'); print(f)").stdout == b"7\n"


@pytest.mark.parametrize("installed", [roles.from_environment, os.path.join])
def test_installed_code_and_dsrun_travel_by_name(installed):
    code = "print(f is getattr(sys.modules[f.__module__], f.__name__))"
    data = dumps(installed, KEY)
    assert elsewhere(data, code).stdout == b"True\n"
    assert installed.__code__.co_code not in data


@pytest.mark.parametrize("other", ["mine/fast.so", "mine-1.0.dist-info/RECORD"])
def test_a_missing_package_that_cannot_travel_is_named_with_the_host(imported, other):
    mine = imported("mine", {"mine/__init__.py": "def f(): return 1", other: ""})
    said = elsewhere(dumps(mine.f, KEY)).stderr.decode()
    assert f"PipelineError: Host {socket.gethostname()} has no module 'mine'" in said


def test_a_class_that_comes_home_keeps_its_methods(imported):
    mine = imported("mine", {"mine.py": "N = 1\nclass Row:\n  def n(self): return N"})

    class Inner(mine.Row):
        pass

    answer = "from dsrun.net import codec; sys.stdout.buffer.write(codec.dumps([k() for k in f]))"
    rows = pickle.loads(elsewhere(dumps([mine.Row, Inner], KEY), answer).stdout)
    mine.N = 2
    assert [(type(row), row.n()) for row in rows] == [(mine.Row, 2), (Inner, 2)]


def test_a_traceback_names_the_file_and_the_line(imported):
    mine = imported("mine", {"mine.py": "def f():\n  return 1 / 0"})
    assert f'"{mine.__file__}", line 2' in elsewhere(dumps(mine.f, KEY)).stderr.decode()


def test_what_cannot_be_pickled_is_named():
    class Reader:
        def __init__(self):
            self.rows = (row for row in ())

    with pytest.raises(PipelineError, match=r"generator named 'rows'.*first use"):
        dumps(Reader(), KEY)


def test_nothing_is_unpickled_without_the_right_signature(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    pickle.dump([MakesFolder()], file := pickles.new_file())
    data = pickles.signed(file, KEY)
    for bad, key in [(data, b"other"), (data + b".", KEY), (data[:20], KEY), (b"", KEY)]:
        with pytest.raises(PipelineError, match="not signed"):
            loads(bad, key)
    assert not (tmp_path / "made").exists()
    loads(bytearray(data), KEY)
    assert (tmp_path / "made").exists()


def test_another_python_is_named_with_the_host(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pickles, "_PYTHON", bytes([3, 7]))
        data = dumps(1, KEY)
    with pytest.raises(PipelineError, match=rf"{socket.gethostname()} runs .* from Python 3\.7"):
        loads(data, KEY)


@pytest.mark.parametrize("call", [dumps, loads])
def test_the_stand_in_key_is_refused(call):
    with pytest.raises(ConfigError, match="Set DSRUN_KEY"):
        call(b"", authentication.NO_KEY)


@pytest.mark.parametrize("kind", [set, frozenset])
def test_a_set_keeps_its_order_under_any_hash_seed(kind):
    labels = kind(f"class {number}" for number in range(50))
    code = "print(list(f[0]), f[0] is f[1], isinstance(f[0], f[2]), 'class 7' in f[0])"
    said = elsewhere(dumps([labels, labels, kind], KEY), code).stdout.decode()
    assert said == f"{list(labels)} True True True\n"


def test_wrappers_that_borrow_a_functions_name_keep_their_own_meaning(imported):
    text = """
import functools, textwrap

def three():
    return 3

class Holder:
    alias = staticmethod(three)
    short = functools.update_wrapper(functools.partial(textwrap.wrap, width=2), textwrap.wrap)

    @staticmethod
    def four():
        return 4
"""
    holder = imported("borrowers", {"borrowers.py": text}).Holder
    done = elsewhere(dumps(holder, KEY), "print(f().alias(), f().four(), f.short('a b c'))")
    assert done.stdout == b"3 4 ['a', 'b', 'c']\n", done.stderr
