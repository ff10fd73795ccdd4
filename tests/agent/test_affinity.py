import pytest

from dsrun.agent.affinity import cores_for


@pytest.fixture
def system(tmp_path):
    """Two nodes of four cores, each core with the hardware threads N and N + 8."""
    files = {"node/node0/cpulist": "0-3,8-11\n", "node/node1/cpulist": "4-7,12-15\n"}
    for cpu in range(16):
        files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 8},{cpu % 8 + 8}\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def shares(system, affinity, allowed, count):
    return [cores_for(affinity, allowed, index, count, system) for index in range(count)]


@pytest.mark.parametrize("affinity", ["cores", "numa"])
@pytest.mark.parametrize("allowed", [range(16), [1, 2, 3, 4, 9], [0, 8]])
def test_shares_are_disjoint_and_fill_the_allowed_set(system, affinity, allowed):
    for count in range(1, len(allowed) + 1):
        divided = shares(system, affinity, allowed, count)
        assert all(divided)
        assert sorted(cpu for share in divided for cpu in share) == list(allowed), count


def test_the_threads_of_a_core_and_the_cores_of_a_node_stay_together(system):
    assert shares(system, "cores", range(16), 4)[0] == [0, 1, 8, 9]
    assert shares(system, "numa", range(16), 2)[1] == [4, 5, 6, 7, 12, 13, 14, 15]
    for share in shares(system, "numa", range(16), 3):
        assert len({cpu % 8 // 4 for cpu in share}) == 1


@pytest.mark.parametrize("affinity", ["cores", "numa"])
def test_more_workers_than_cores_take_turns(system, affinity):
    assert shares(system, affinity, [0, 5], 3) == [[0], [5], [0]]
