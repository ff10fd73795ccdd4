"""What works under torch's forked workers works in a runner."""

import logging
import mmap
import os
import sys
import types
import zipfile

import h5py
import numpy as np
import psutil
import pytest
import torch
from PIL import Image, ImageFile

import dsrun.torch
from dsrun.client.loaders import images
from dsrun.frameworks.python import packing
from dsrun.frameworks.python.batch_task import BatchTask
from dsrun.frameworks.python.inheritance import settings
from tests.client.loaders.datasets import Boxed, Numbers
from tests.support import running_service
from tests.support.processes import only_in_runners

pytestmark = pytest.mark.forks


@pytest.fixture
def remotely(service):
    """Calls a function in a runner."""

    def call(function, kind=dsrun.torch.DataLoader):
        dataset = Numbers(1, only_in_runners(lambda _: function()))
        (batch,) = kind(dataset, compute_config=service.config, collate_fn=list)
        return batch[0]

    return call


def pickled_bytes(service, value):
    task = BatchTask(value, list, True, False)
    payload = packing.pack(task, service.config.key)
    return len(payload.data) + sum(buffer.nbytes for buffer in payload.buffers)


def mapped_paths():
    return {region.path for region in psutil.Process().memory_maps()}


def raw_map(path):
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def loaded_tensor(path):
    torch.save(torch.from_numpy(np.load(path)), path)
    return torch.load(str(path), mmap=True)[5:]


MAPS = {
    "np.load": lambda path: np.load(path, mmap_mode="r"),
    "a view": lambda path: np.asarray(np.load(path, mmap_mode="r"))[::-3],
    "an offset": lambda path: np.memmap(path, np.int64, "c", 2**16 + 128),
    "from_numpy": lambda path: torch.from_numpy(np.load(path, mmap_mode="r+"))[7::2],
    "torch.load": loaded_tensor,
    "mmap": raw_map,
}


@pytest.fixture
def rows(tmp_path):
    np.save(tmp_path / "rows é.npy", np.arange(200_000))
    return tmp_path / "rows é.npy"


@pytest.mark.parametrize("kind", MAPS)
def test_a_mapped_file_travels_as_its_path(service, remotely, rows, kind):
    mapped = MAPS[kind](rows)

    def look():
        return type(mapped), len(mapped), list(map(int, mapped[-200:])), str(rows) in mapped_paths()

    assert remotely(look) == look()
    assert pickled_bytes(service, mapped) < 100_000


def test_a_private_map_that_was_changed_travels_as_a_copy(remotely, rows):
    mapped = np.load(rows, mmap_mode="c")
    mapped[3] = -1
    assert remotely(lambda: mapped[2:5].tolist()) == [2, -1, 4]


def test_what_a_worker_writes_to_a_shared_map_is_in_the_file(remotely, rows):
    mapped = np.load(rows, mmap_mode="r+")
    remotely(lambda: mapped.__setitem__(3, -1))
    assert mapped[3] == -1


def test_a_host_that_lacks_the_file_gets_a_copy_with_a_warning(service, rows, tmp_path, caplog):
    (text_path := tmp_path / "words").write_bytes("één\r\ntwo\r\n".encode())
    with open(text_path, encoding="utf-8", newline="") as text:
        mapped = np.load(rows, mmap_mode="r")
        text.readline()
        text_path.unlink()

        class Removing:
            def __reduce__(self):  # After the map has been pickled as its path.
                rows.unlink(missing_ok=True)
                return tuple, ()

        held = mapped, Removing()
        read = only_in_runners(lambda _: [held[0][-1], text.read()])
        assert list(dsrun.from_shards([0], read, service.config)) == [199_999, "two\r\n"]
    named = sorted(message.partition(" is missing")[0] for message in caplog.messages)
    assert named == [str(rows), str(text_path)]


@pytest.mark.parametrize("whole", [torch.arange(100_000), np.arange(100_000)], ids=type)
def test_views_travel_once(service, remotely, whole):
    views = [whole[start : start + 50_000 : 2] for start in range(0, 50_000, 1000)]
    views.append(whole.reshape(1000, 100).T)
    assert pickled_bytes(service, views) < 1.4 * 800_000
    assert remotely(lambda: [view[-1].tolist() for view in views]) == [
        v[-1].tolist() for v in views
    ]


def test_windows_travel_as_their_base_and_a_small_part_as_itself(service, remotely):
    whole = np.asfortranarray(np.arange(100_000).astype("datetime64[s]").reshape(2, -1))
    windows = np.lib.stride_tricks.sliding_window_view(whole[1], 1000)
    assert pickled_bytes(service, windows) < 1.2 * whole.nbytes
    assert pickled_bytes(service, whole[:, :10]) < 100_000
    assert remotely(lambda: windows[-1].tolist()) == windows[-1].tolist()


def test_a_large_pickle_is_warned_of_once(service, monkeypatch, caplog):
    monkeypatch.setattr(images, "_LARGE_BYTES", 1 << 20)
    samples = [
        (row, bytes([n]) * (1 << 20)) for n, row in enumerate(torch.ones(2, 9).share_memory_())
    ]
    loader = dsrun.DataLoader(samples, compute_config=service.config, collate_fn=list)
    assert [(row.sum(), text[-1]) for _ in range(2) for ((row, text),) in loader] == [
        (9, 0),
        (9, 1),
    ] * 2
    (large,) = caplog.messages
    assert "The dataset takes 2 MB as a pickle" in large


def test_read_only_handles_are_opened_again(remotely, tmp_path):
    (tmp_path / "bytes").write_bytes(b"abcdef")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["group/x"] = np.arange(4)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("name", "text")
    with (
        open(tmp_path / "bytes", "rb") as raw,
        h5py.File(tmp_path / "a.h5") as file,
        zipfile.ZipFile(tmp_path / "a.zip") as archive,
    ):
        raw.read(2)
        group, column = file["group"], file["group/x"]

        def read():
            return raw.read(), file["group/x"][1], group["x"][2], column[3], archive.read("name")

        assert remotely(read) == (b"cdef", 1, 2, 3, b"text")


def test_a_file_that_is_open_for_writing_is_refused(remotely, tmp_path):
    with open(tmp_path / "log", "wb") as file, pytest.raises(dsrun.PipelineError, match="'file'"):
        remotely(lambda: file.name)


@pytest.mark.parametrize("kind", [dsrun.torch.DataLoader, dsrun.DataLoader])
def test_the_scripts_variables_paths_and_switches_arrive(remotely, monkeypatch, tmp_path, kind):
    (tmp_path / "reads_at_import.py").write_text("import os; ROOT = os.environ['DATA_ROOT']")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("DATA_ROOT", "/däta")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)

    def look():
        variables = os.environ["RANK"], os.environ["CUDA_VISIBLE_DEVICES"]
        pillow = ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS
        return __import__("reads_at_import").ROOT, *variables, *pillow

    assert remotely(look, kind) == ("/däta", "0", "-1", True, None)


@pytest.fixture(scope="module")
def with_an_identity(tmp_path_factory):
    environ = {**os.environ, "CLOUD_KEY_ID": "the service's", "CLOUD_TOKEN": "the service's"}
    named = "-x", "SCRATCH=the service's"
    with running_service(
        tmp_path_factory.mktemp("s"), 1, launch_args=named, env=environ
    ) as started:
        yield started


@pytest.mark.parametrize("in_tf_data", [False, True])
@pytest.mark.parametrize(
    ("user", "expected"),
    [
        (None, ["mine", "", "mine", "mine", "the service's"]),
        ("another", ["the service's", "the service's", "", "mine", "the service's"]),
    ],
)
def test_the_own_service_gets_the_whole_environment_and_anothers_what_is_named(
    with_an_identity, monkeypatch, in_tf_data, user, expected
):
    names = "CLOUD_KEY_ID", "CLOUD_TOKEN", "PGPASSWORD", "MAX_TOKEN_LEN", "SCRATCH"
    for name in "CLOUD_KEY_ID", "PGPASSWORD", "MAX_TOKEN_LEN":
        monkeypatch.setenv(name, "mine")
    monkeypatch.setenv("DSRUN_SEND_VARIABLES", "MAX_TOKEN_LEN, UNSET")
    if user:
        monkeypatch.setattr(settings, "callers", types.SimpleNamespace(user_name=lambda: user))

    def look(*_):  # Checks pass over a field that never repeats.
        yield ",".join([*(os.environ.get(name, "") for name in names), os.urandom(4).hex()])

    if in_tf_data:
        import tensorflow as tf

        dataset = tf.data.Dataset.from_generator(look, tf.string)
        (text,) = dsrun.send_to_data_service(dataset, with_an_identity.config, ordered=False)
        text = text.numpy().decode()
    else:
        (text,) = dsrun.from_shards([0], look, compute_config=with_an_identity.config)
    assert text.split(",")[:-1] == expected


def test_torchs_defaults_registry_and_rank_arrive(service, monkeypatch, tmp_path):
    def make(_):
        dist = torch.distributed
        return Boxed([str(torch.ones(()).dtype), dist.is_initialized(), dist.get_world_size()])

    rules = sys.modules["torch.utils.data._utils.collate"].default_collate_fn_map
    monkeypatch.setitem(rules, Boxed, lambda batch, **_: batch[0].values)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.set_default_dtype(torch.float64)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        batches = list(
            dsrun.torch.DataLoader(Numbers(1, only_in_runners(make)), compute_config=service.config)
        )
    finally:
        torch.set_default_dtype(torch.float32)
        torch.distributed.destroy_process_group()
    assert batches == [["torch.float64", True, 1]]


def test_records_reach_the_trainers_handlers_at_its_levels(remotely, caplog):
    def talk():
        logging.getLogger("mine").info("read %d%%", 5, extra={"sample": 7})
        logging.getLogger("mine").debug("hidden")
        logging.getLogger("other").info("hidden")
        try:
            raise KeyError("gone")
        except KeyError:
            logging.getLogger("other").exception("caught")

    logging.getLogger("mine").setLevel(logging.INFO)
    remotely(talk)
    told, caught = caplog.records
    assert (told.name, told.levelname, told.getMessage()) == ("mine", "INFO", "read 5%")
    assert (told.sample, told.funcName) == (7, "talk")
    assert "KeyError: 'gone'" in caught.getMessage()


def test_a_small_package_with_heavy_imports_is_preloaded(monkeypatch):
    for name in ["lazy.first", *(f"needed.part{n}" for n in range(99)), "lazy.collators", "light"]:
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
        sys.modules[name].__file__ = f"/lib/site-packages/{name}.py"
    variables = settings.to_send(b"")
    preload = packing._choose_preload({"lazy.collators", "light"}, variables, may_import=True)
    assert preload.modules == ["lazy.collators"]


@pytest.mark.slow
def test_what_a_sample_imports_is_preloaded_if_the_trainer_has_it(service):
    import sklearn.linear_model  # noqa: F401

    def imports_late(_):
        was_there = "sklearn.linear_model" in sys.modules
        from sklearn.linear_model import Ridge

        return [was_there, Ridge.__name__]

    assert list(
        dsrun.torch.DataLoader(
            Numbers(1, only_in_runners(imports_late)), None, compute_config=service.config
        )
    ) == [[True, "Ridge"]]
