"""What release 2 stored. Commit ac3dfca ran write_samples.py, and the samples never change."""

import shutil

import pytest
import tensorflow as tf

import dsrun
from dsrun import dds
from tests.released.loaders import LOADERS
from tests.released.readings import SAMPLES, sample
from tests.released.streams import STREAMS, take
from tests.released.write_samples import KEY
from tests.support import running_service

# A state has a digest of its pipeline's graph, which TensorFlow writes otherwise in later releases.
WRITTEN_WITH = "2.15" if tf.__version__.startswith("2.15.") else "2.21"
FOLDER = SAMPLES / f"release-2/tensorflow-{WRITTEN_WITH}"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def reopened(tmp_path_factory):
    """One worker of the two, on the stored work directory."""
    folder = tmp_path_factory.mktemp("reopened")
    work = shutil.copytree(FOLDER / "work", folder / "work")
    with running_service(folder, 1, "--encrypt", "--work-dir", work) as running:
        yield running


def test_an_encrypted_services_config():
    config = dsrun.TfDataServiceConfig.read(FOLDER / "compute.json")
    assert (config.encrypt, config.key, config.workers_per_dispatcher) == (True, KEY, 2)
    assert sample(FOLDER / "compute.json").items() <= config.to_dict().items()


def test_a_work_directory_opens_with_its_secret_key_and_its_journal(reopened):
    assert reopened.config.key == KEY
    assert "may have been seen" not in reopened.log()
    address, name = reopened.config.dispatcher_addresses[0], (FOLDER / "dataset-id.txt").read_text()
    assert take(dds.distribute_from_dataset_id(address, name.strip(), None)) == [0, 1, 2]


@pytest.mark.parametrize("name", STREAMS)
def test_a_streams_state_is_followed_by_the_same_rows(request, name):
    stream, stored = STREAMS[name], sample(FOLDER / "streams.json")[name]
    # Only on one worker has an endless, unordered stream a point where all before it has come.
    service = request.getfixturevalue("reopened" if stream.length else "service")
    ranks = stream.send(service.config)
    for rank, state in zip(ranks, stored["states"]):
        rank.load_state_dict(state)
    assert stream.read_on(ranks) == stored["epochs"]


@pytest.mark.parametrize("name", [name for name in STREAMS if name.startswith("shared")])
def test_one_rank_goes_on_from_the_states_of_two(service, name):
    stream, stored = STREAMS[name], sample(FOLDER / "streams.json")[name]
    sent = dsrun.send_to_data_service(stream.build(), service.config, ordered=stream.ordered)
    sent.load_state_dict(stored["states"])
    for epoch in stored["epochs"]:
        assert sorted(take(sent)) == sorted(tf.nest.flatten(epoch))


@pytest.mark.parametrize(
    "name", [f"{kind}, unordered" for kind in ("rows in memory", "records", "cached")]
)
def test_an_unordered_state_resumes_where_the_default_is_now_ordered(service, name):
    stored = sample(FOLDER / "streams.json")[name]
    sent = dsrun.send_to_data_service(STREAMS[name].build(), service.config)
    sent.load_state_dict(stored["states"])
    assert [sorted(take(sent)) for _ in range(2)] == stored["epochs"]


def test_a_checkpoint_with_an_iterator(service):
    (sent,) = STREAMS["records, ordered"].send(service.config)
    tf.train.Checkpoint(data=(iterator := iter(sent))).read(str(FOLDER / "checkpoint"))
    assert take(iterator) == sample(FOLDER / "checkpoint.json")["rest"]


@pytest.mark.parametrize("name", LOADERS)
def test_a_loaders_state_is_followed_by_the_same_data(service, name):
    loader, stored = LOADERS[name](service.config), sample(FOLDER / "loaders.json")[name]
    loader.load_state_dict(stored["state"])
    assert [list(loader), list(loader)] == stored["epochs"]
