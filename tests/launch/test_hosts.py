import pytest

from dsrun.errors import ConfigError
from dsrun.launch import host_list
from dsrun.launch.host_list import Host
from dsrun.launch.hosts import allocation

CLEAN = "# workers\na:4\nb.site slots=2  # the small one\n\nc\n[fd00::1]:3\nme@d max-slots=8\nc\n"
HOSTS = (Host("a", 4), Host("b.site", 2), Host("c", 2), Host("fd00::1", 3), Host("me@d", 1))
SAVED = {
    "clean": CLEAN.encode(),
    "mark": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "latin-1 comment": CLEAN.replace("small", "café").encode("latin-1"),
    "no last line end": CLEAN.rstrip().encode(),
    "stray spaces": CLEAN.replace("\n", " \t\n\xa0 ").replace("=", " = ").encode(),
    "joined files": CLEAN.replace("\nc\n", "\n\ufeff c\n").encode() + b"\x1a",
}


@pytest.mark.parametrize("form", SAVED)
def test_a_hostfile_reads_the_same_however_it_was_saved(form, tmp_path):
    (tmp_path / "hosts").write_bytes(SAVED[form])
    assert host_list.read_file(tmp_path / "hosts") == HOSTS


def test_a_list_takes_the_same_forms():
    assert host_list.parse_list("a:4, b.site slots=2,c,[fd00::1]:3,me@d,c,") == HOSTS


@pytest.mark.parametrize(
    "line", ["a:x", "a:0", "a:-1", "a 4", "a slots=", "fd00::1", "[a]", "-oProxyCommand=x", "a;b"]
)
def test_a_bad_line_is_named_with_its_file(line, tmp_path):
    (tmp_path / "hosts").write_bytes(f"# first\r\nb\r\n{line}\r\n".encode())
    with pytest.raises(ConfigError) as raised:
        host_list.read_file(tmp_path / "hosts")
    assert str(raised.value).startswith(f"{tmp_path / 'hosts'}, line 3: ")
    assert repr(line) in str(raised.value)


def test_a_file_of_comments_is_refused(tmp_path):
    (tmp_path / "hosts").write_text("# a\n")
    with pytest.raises(ConfigError, match="names no host"):
        host_list.read_file(tmp_path / "hosts")


def test_ranks_fill_the_hosts_in_order():
    assert host_list.fill(HOSTS, 5) == (Host("a", 4), Host("b.site", 1))


@pytest.mark.parametrize(
    ("tasks", "ranks", "slots"),
    [("2(x2),1", None, [2, 2, 1]), ("", None, [1, 1, 1]), ("1(x3)", 8, [3, 3, 2])],
)
def test_an_allocation_has_a_slot_for_each_task(tasks, ranks, slots):
    environ = {"SLURM_JOB_NODELIST": "n[09-10],x", "SLURM_TASKS_PER_NODE": tasks}
    assert allocation.hosts(environ, ranks) == tuple(map(Host, ["n09", "n10", "x"], slots))


@pytest.mark.parametrize("tasks", ["2(x3)", "two"])
def test_tasks_that_do_not_fit_the_nodes_are_refused(tasks):
    with pytest.raises(ConfigError, match="SLURM_TASKS_PER_NODE"):
        allocation.hosts({"SLURM_JOB_NODELIST": "a,b", "SLURM_TASKS_PER_NODE": tasks}, None)


def test_a_heterogeneous_job_has_the_nodes_of_all_its_groups():
    environ = {"SLURM_JOB_NODELIST": "gpu1", "SLURM_TASKS_PER_NODE": "4"}
    environ |= {f"{name}_HET_GROUP_0": value for name, value in environ.items()}
    environ |= {
        "SLURM_JOB_NODELIST_HET_GROUP_1": "cpu[1-2]",
        "SLURM_TASKS_PER_NODE_HET_GROUP_1": "8(x2)",
    }
    cpus = Host("cpu1", 8), Host("cpu2", 8)
    assert allocation.hosts(environ, None) == (Host("gpu1", 4), *cpus)
    assert allocation.hosts(environ, None, [1]) == cpus
    with pytest.raises(ConfigError, match="has the groups 0 to 1"):
        allocation.hosts(environ, None, [2])
