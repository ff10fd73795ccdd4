"""Which workers each rank uses."""

import itertools

from dsrun.client.loaders.choice import workers_for


def test_all_workers_are_used_and_processes_stay_few():
    for workers, size in itertools.product(range(1, 20), repeat=2):
        parts = [workers_for(rank, size, range(workers), range(workers)) for rank in range(size)]
        assert set(itertools.chain(*parts)) == set(range(workers))
        assert min(map(len, parts)) >= min(2, workers)
        assert sum(map(len, parts)) <= workers + 2 * size


def test_a_lost_worker_moves_no_other():
    up = set(range(8)) - {1}
    assert [workers_for(rank, 2, range(8), up) for rank in (0, 1)] == [[0, 2, 3, 4], [4, 5, 6, 7]]
