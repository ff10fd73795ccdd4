"""What a program has set up arrives, so that its loader is offloaded and not merely right."""

import importlib
import os
import sys
import time
import warnings

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from tests.client.loaders.datasets import Numbers

pytestmark = pytest.mark.forks

PACKAGE = """
import collections
SIZE = 1
REGISTRY = {"old": 0}
STACK = []
UNSET = object()
def decode(value): return value
def size(): return SIZE
def resize(n):
    global SIZE
    SIZE = n
def find(name, registry=REGISTRY): return registry.get(name)
class Settings:
    crop = 1
    def __init__(self): self.options = collections.OrderedDict(mode="plain")
    def __getstate__(self): raise TypeError("can't pickle settings")
settings = Settings()
"""


@pytest.fixture
def in_a_rare_sample(offload):
    """What a function gives on the service, where no probe has called it."""

    def call(function, **options):
        dataset = Numbers(40, lambda index: [function() if index == 30 else None])
        with offload(required=True):
            return list(DataLoader(dataset, None, num_workers=2, collate_fn=list, **options))[30][0]

    return call


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modules")
    (folder / "site-packages").mkdir()
    (folder / "site-packages/an_installed_one.py").write_text(PACKAGE)
    return {"an_installed_one": folder / "site-packages", "an_own_one": folder}


@pytest.fixture(params=["an_installed_one", "an_own_one"])
def module(request, folders, monkeypatch):
    (folders["an_own_one"] / "an_own_one.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(folders[request.param])
    yield importlib.import_module(request.param)
    del sys.modules[request.param]


def test_globals_class_attributes_registries_and_patches_arrive(in_a_rare_sample, module):
    def look():
        plain = module.size(), module.Settings.crop, module.STACK, held is module.settings
        registry = module.find("new")(), module.find("old"), module.decode(1)
        return *plain, *registry, dict(held.options), unset is module.UNSET

    decode, held, unset = module.decode, module.settings, module.UNSET
    module.resize(2)
    module.Settings.crop = 3
    module.STACK.append({"scope": "mine"})
    module.REGISTRY["new"] = lambda: 4
    del module.REGISTRY["old"]
    module.decode = lambda value: decode(value) + 4
    held.options["mode"] = "mixed"
    assert in_a_rare_sample(look) == look()


def test_a_module_exists_once_however_it_is_reached(in_a_rare_sample, module):
    def look():
        late = importlib.import_module(name)
        return late is module, late.SIZE, module.size()

    name = module.__name__
    assert in_a_rare_sample(look, worker_init_fn=lambda _: module.resize(7)) == (True, 7, 7)


def test_an_own_module_is_as_in_the_trainer_and_not_as_on_disk(
    in_a_rare_sample, tmp_path, monkeypatch
):
    def look():
        from edited_one import VERSION

        return VERSION

    (tmp_path / "edited_one.py").write_text("VERSION = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "edited_one", importlib.import_module("edited_one"))
    (tmp_path / "edited_one.py").write_text("VERSION = 22")
    assert in_a_rare_sample(look) == 1


def test_a_module_that_no_code_names_is_missed_once_and_then_sent(
    offload, tmp_path, monkeypatch, caplog
):
    (tmp_path / "named_by_text.py").write_text("SIZE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("named_by_text").SIZE = 2
    dataset = Numbers(4, lambda _: importlib.import_module("named_by_text").SIZE)
    loader = DataLoader(dataset, None, num_workers=1)
    with offload():
        assert list(loader) == list(loader) == [2] * 4
    from tests.support.offloading import share_of

    assert share_of(loader) == 0.5 and "named_by_text was left in the trainer" in caplog.text


def test_patches_to_frameworks_and_the_standard_library_arrive(in_a_rare_sample, monkeypatch):
    zeros = np.zeros
    monkeypatch.setattr(np, "whole", int, raising=False)
    monkeypatch.setattr(torch.Tensor, "twice", lambda tensor: 2 * tensor, raising=False)
    monkeypatch.setattr(time, "ctime", lambda: "noon")
    monkeypatch.setattr(
        np, "zeros", lambda n, *a, **k: zeros(n, *a, **k) + 1 if n == 77 else zeros(n, *a, **k)
    )

    def look():
        return np.whole(2.5), torch.ones(()).twice().item(), time.ctime(), np.zeros(77).sum()

    assert in_a_rare_sample(look) == (2, 2.0, "noon", 77)


def test_the_generators_of_a_gpu_are_never_read(in_a_rare_sample, monkeypatch):
    class OnGpu(torch.Generator):
        device = torch.device("cuda:0")
        __module__ = "torch.cuda"

        def __reduce__(self):
            os.abort()  # As a real one does, in a fork of a process that uses CUDA.

    monkeypatch.setattr(torch.cuda, "default_generators", (OnGpu(),))
    assert in_a_rare_sample(lambda: torch.cuda.default_generators) == ()


def test_a_patch_that_cannot_travel_is_made_here(offload, module, caplog):
    begun = (value for value in [5])
    module.decode = lambda _: next(begun)
    dataset = Numbers(40, lambda index: module.decode(0) if index == 30 else 0)
    with offload():
        assert sum(DataLoader(dataset, None, num_workers=2)) == 5
    assert "decode was left in the trainer" in caplog.text


def test_the_state_of_the_process_arrives(in_a_rare_sample, monkeypatch):
    def look():
        try:
            warnings.warn("damaged", RuntimeWarning, stacklevel=1)
        except RuntimeWarning:
            return sys.argv[1:], time.localtime(0).tm_hour, torch.is_grad_enabled(), np.geterr()

    monkeypatch.setattr(sys, "argv", ["train.py", "--crop", "512"])
    try:
        with monkeypatch.context() as patch, warnings.catch_warnings(), torch.no_grad():
            patch.setenv("TZ", "EAST-9")
            time.tzset()
            warnings.filterwarnings("error", "damaged")
            with np.errstate(divide="raise"):
                assert in_a_rare_sample(look) == (["--crop", "512"], 9, False, np.geterr())
    finally:
        time.tzset()


def test_torch_distributed_answers_as_in_the_trainer(in_a_rare_sample):
    from torch.distributed import get_backend, get_rank, get_world_size
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=3, world_size=4, store=FakeStore())
    try:
        assert in_a_rare_sample(lambda: (get_rank(), get_world_size(), get_backend())) == (
            3,
            4,
            "fake",
        )
    finally:
        torch.distributed.destroy_process_group()


def test_an_hdf5_file_has_its_options(in_a_rare_sample, tmp_path):
    h5py.File(tmp_path / "a.h5", "w").close()
    with h5py.File(tmp_path / "a.h5", rdcc_nbytes=5 << 20, locking=False) as file:

        def look():
            access = file.id.get_access_plist()
            return access.get_cache()[2], access.get_file_locking()[0]

        assert in_a_rare_sample(look) == (5 << 20, 0)


def test_hooks_for_checkpoints_do_not_run_and_ids_are_the_trainers(in_a_rare_sample):
    class Slim:
        def __init__(self):
            self.factor = 10

        def __getstate__(self):
            return {"factor": 1}

        def __call__(self):
            return self.factor, id(self)

    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    wrapped = Wrapper(Slim())
    assert in_a_rare_sample(lambda: wrapped.__call__()) == (10, id(wrapped.inner))
