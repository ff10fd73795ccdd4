import pytest

from dsrun import ConfigError
from dsrun.config.nodelist import expand


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("", ""),
        (" a, b\n", "a b"),
        ("gpu[08-10,7],login", "gpu08 gpu09 gpu10 gpu7 login"),
        ("n[9-10].site", "n9.site n10.site"),
        ("r[1-2]n[01,03]", "r1n01 r1n03 r2n01 r2n03"),
    ],
)
def test_a_list_expands_in_order(text, names):
    assert expand(text) == names.split()


@pytest.mark.parametrize(
    "text",
    ["n[1-2", "n1]", "n[[1]]", "n[]", "n[a]", "n[3-1]", "n[1-9999999999]", "[1-9999][1-9999]"],
)
def test_a_broken_list_is_quoted(text):
    with pytest.raises(ConfigError, match="not a Slurm node list") as raised:
        expand(text)
    assert text in str(raised.value)
