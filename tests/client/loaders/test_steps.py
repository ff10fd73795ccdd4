"""How an epoch is dealt to the ranks, for all small cases. Needs no service."""

import itertools

import pytest
import torch
from torch.utils.data import DistributedSampler

from dsrun.config.placement import Placement
from dsrun.frameworks.pytorch.trainer.sampling import Sampling

CASES = list(itertools.product(range(26), (1, 2, 3, 5), (1, 2, 4), (False, True)))


def shuffled(length, rank, size, batch_size, drop_last=False):
    return Sampling(range(length), True, None, batch_size, drop_last, 3, Placement(rank, size, ""))


def batches(sampling, position=0):
    return [indices for _, indices in sampling.steps(1, position)]


def flat(shares):
    return sorted(index for share in shares for batch in share for index in batch)


def test_ranks_get_disjoint_shares_and_as_many_batches():
    for length, size, batch_size, drop_last in CASES:
        ranks = [shuffled(length, rank, size, batch_size, drop_last) for rank in range(size)]
        shares = [batches(sampling) for sampling in ranks]
        assert {len(share) for share in shares} == {len(sampling) for sampling in ranks}
        assert len({len(share) for share in shares}) == 1
        assert all(0 < len(batch) <= batch_size for share in shares for batch in share)
        if drop_last:
            assert len(set(flat(shares))) == length - length % (size * batch_size)
        elif length < size or batch_size == 1:  # Equal counts can't be had without repeats.
            assert set(flat(shares)) == set(range(length))
            assert len(flat(shares)) - length < size
        else:
            assert flat(shares) == list(range(length))


def test_any_size_goes_on_from_any_step():
    for length, size, later in itertools.product((23, 24, 25), (1, 2, 3), (1, 2, 3, 4)):
        steps = [list(shuffled(length, rank, size, 4).steps(1, 0)) for rank in range(size)]
        for taken in range(len(steps[0]) + 1):
            position = sum(count for count, _ in steps[0][:taken])
            before = [[indices for _, indices in own[:taken]] for own in steps]
            after = [batches(shuffled(length, rank, later, 4), position) for rank in range(later)]
            if later == size:
                assert after == [[indices for _, indices in own[taken:]] for own in steps]
            if 0 < length - position < later:
                assert set(flat(before + after)) == set(range(length))
            else:
                assert flat(before + after) == list(range(length))


@pytest.mark.parametrize("sampler_drops", [False, True])
def test_a_distributed_sampler_gives_what_it_gives_torch(sampler_drops):
    for length, size, batch_size, drop_last in CASES:
        if length >= size:
            sampler = DistributedSampler(range(length), size, size - 1, drop_last=sampler_drops)
            place = Placement(size - 1, size, "")
            ours = Sampling(range(length), False, sampler, batch_size, drop_last, 0, place)
            theirs = torch.utils.data.BatchSampler(sampler, batch_size, drop_last)
            assert (batches(ours), len(ours)) == (list(theirs), len(theirs))


def test_an_even_epoch_is_shuffled_as_distributed_sampler_does():
    sampler = DistributedSampler(range(24), 3, 1, seed=3)
    sampler.set_epoch(1)
    assert batches(shuffled(24, 1, 3, 4)) == list(torch.utils.data.BatchSampler(sampler, 4, False))


def test_a_batch_samplers_last_batches_are_split_rather_than_repeated():
    given = [[0, 1], [2], [3, 4, 5], [6, 7, 8, 9]]
    places = [Placement(rank, 3, "") for rank in range(3)]
    shares = [batches(Sampling(range(10), False, given, None, False, 0, p)) for p in places]
    assert shares == [[[0, 1], [6]], [[2], [7]], [[3, 4, 5], [8, 9]]]


@pytest.mark.parametrize("own_generator", [False, True])
def test_ranks_agree_on_a_random_sampler_and_leave_the_generators_alone(own_generator):
    shares = []
    for rank in range(2):
        torch.manual_seed(rank)
        generator = torch.Generator().manual_seed(rank) if own_generator else None
        sampler = torch.utils.data.SubsetRandomSampler(range(1000), generator)
        before = (generator or torch.default_generator).get_state()
        sampling = Sampling(range(1000), False, sampler, 10, False, 0, Placement(rank, 2, ""))
        shares.append(batches(sampling))
        assert torch.equal(before, (generator or torch.default_generator).get_state())
    assert flat(shares) == list(range(1000))
    assert shares[1] != [indices for _, indices in sampling.steps(2, 0)]


def test_an_endless_sampler_is_read_as_far_as_needed():
    sampling = Sampling(None, False, itertools.count(), 2, False, 0, Placement(1, 2, ""))
    assert next(sampling.steps(0, 1000)) == (4, [1001, 1003])
