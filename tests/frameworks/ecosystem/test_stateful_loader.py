"""torchdata's StatefulDataLoader: a state from either side resumes on either side."""

import contextlib
import itertools
import pickle

import pytest
import torch
from torch.utils import data

import dsrun.torch
from tests.client.loaders.datasets import Numbers
from tests.support.offloading import meter_of

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.ecosystem,
    pytest.mark.filterwarnings("ignore:'set_vital' is deprecated"),
]


def row(number):
    return torch.tensor(number)


class Stream(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info().id
        return (row(100 * worker + number) for number in range(19 - 14 * worker))


class Counting(data.IterableDataset):
    number = 0

    def __iter__(self):
        worker = data.get_worker_info().id
        while self.number < 19 - 14 * worker:
            self.number += 1
            yield row(100 * worker + self.number)

    def state_dict(self):
        return {"number": self.number}

    def load_state_dict(self, state):
        self.number = state["number"]


def stateful(dataset, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    torch.manual_seed(0)
    shuffle = not isinstance(dataset, data.IterableDataset)
    return StatefulDataLoader(dataset, 2, shuffle or None, **{"num_workers": 2, **options})


@pytest.mark.parametrize("interval", [1, 4])
@pytest.mark.parametrize("dataset", [Numbers(25, row), Stream(), Counting()], ids=type)
def test_each_side_resumes_the_others_state(service, dataset, interval):
    def side(is_offloaded):
        return (
            dsrun.torch.offload(service.config, local_workers=0)
            if is_offloaded
            else contextlib.nullcontext()
        )

    def numbers(loader, is_offloaded, steps=None):
        rows = [one for batch in itertools.islice(iter(loader), steps) for one in batch.tolist()]
        if is_offloaded:
            assert meter_of(loader).elements == (meter_of(loader).by_service or 0)
        return rows

    whole = numbers(stateful(dataset, snapshot_every_n_steps=interval), False)
    for steps, saves, resumes in (0, 1, 1), (1, 1, 0), (5, 0, 1), (5, 1, 0), (9, 1, 1), (13, 1, 1):
        first, second = (stateful(dataset, snapshot_every_n_steps=interval) for _ in range(2))
        with side(saves):
            seen = numbers(first, saves, steps)
            state = pickle.dumps(first.state_dict())
        with side(resumes):
            second.load_state_dict(pickle.loads(state))
            assert seen + numbers(second, resumes) == whole, steps


@pytest.mark.parametrize("persistent_workers", [False, True])
def test_a_resumed_run_has_the_same_augmentations(service, persistent_workers):
    dataset = Numbers(40, lambda index: index + torch.rand(()))
    first, second = (stateful(dataset, persistent_workers=persistent_workers) for _ in range(2))
    with dsrun.torch.offload(service.config):
        list(first)
        next(iterator := iter(first))
        second.load_state_dict(first.state_dict())
        rest = torch.cat(list(iterator)).tolist()
        assert (torch.cat(list(second)).tolist(), len(rest)) == (rest, 38)
        second.load_state_dict(first.state_dict())
        assert torch.cat(list(second)).int().tolist() == torch.cat(list(first)).int().tolist()


def test_a_state_for_other_workers_is_refused(service):
    other = stateful(Counting(), num_workers=1)
    with dsrun.torch.offload(service.config):
        other.load_state_dict(stateful(Counting()).state_dict())
        with pytest.raises(dsrun.ConfigError, match="another num_workers"):
            iter(other)


def test_a_map_style_dataset_with_a_state_in_each_worker_stays_local(service, caplog):
    class Remembering(Numbers):
        state_dict, load_state_dict, number = Counting.state_dict, Counting.load_state_dict, 0

    with dsrun.torch.offload(service.config):
        assert [batch.tolist() for batch in stateful(Remembering(1, row))] == [[0]]
    assert "stays on this host. It has a state_dict" in caplog.text
