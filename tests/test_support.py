"""The tests' own tools."""

import shutil
import sys

from tests.support.jobs import ROOT, finished

FAILING = """
import sys
from tests.support.jobs import finished

def say(*words):
    return finished([sys.executable, "-c", "import sys; print('-'.join(sys.argv[1:]))", *words])

def test_passes():
    say("an", "earlier", "test")

def test_fails():
    say("the", "cause")
    assert False
"""


def test_a_failing_test_shows_and_keeps_the_logs_of_its_own_processes(tmp_path):
    shutil.copytree(ROOT / "tests/support", tmp_path / "tests/support")
    for name in "__init__.py", "conftest.py":
        shutil.copy(ROOT / "tests" / name, tmp_path / "tests")
    (tmp_path / "tests/test_it.py").write_text(FAILING)
    status, output = finished([sys.executable, "-m", "pytest"], cwd=tmp_path)
    assert (status, "the-cause" in output, "an-earlier-test" in output) == (1, True, False), output
    (kept,) = (tmp_path / "build/logs").glob("*/*")
    assert "test_fails" in kept.parent.name
    assert kept.read_text().endswith("the-cause\n")
