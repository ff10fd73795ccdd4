import re
import sys

import pytest

from tests.support.jobs import ROOT, succeeded

pytestmark = [pytest.mark.frameworks, pytest.mark.ecosystem]

OFFLOADED = [sys.executable, "-m", "dsrun", "-np", 2, "compute", "c.json", "--offload", "--"]


@pytest.mark.parametrize(
    "launcher, name", [pytest.param(OFFLOADED, "lightning", marks=pytest.mark.slow), ([], "jax")]
)
def test_the_example_learns(tmp_path, environ, launcher, name):
    argv = [*launcher, sys.executable, ROOT / f"examples/train_{name}.py"]
    output = succeeded(argv, env=environ, cwd=tmp_path)
    assert float(re.search(r"^accuracy (\S+)", output, re.MULTILINE)[1]) > 0.8
    assert not re.search("stays on this host|does without|no effect", output)
