"""Two ranks under torchrun, which find their rank and size by themselves."""

import itertools
import json
import os
import re
import sys

import pytest

from tests.support.jobs import ROOT, succeeded

pytestmark = pytest.mark.frameworks


def torchrun(service, folder, *command):
    # torch's TCP store listens on every interface, so the ranks meet through files.
    meeting = [
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={folder}/rdzv",
    ]
    environ = {
        **os.environ,
        "DSRUN_CONFIG": str(service.path),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    return succeeded([*launcher, "--local-addr=127.0.0.1", *command], env=environ)


@pytest.fixture(scope="module")
def ranks(service, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    torchrun(service, folder, ROOT / "tests/frameworks/pytorch/ddp_rank.py", folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("run", ["known", "unknown", "workers", "persistent"])
def test_three_epochs_in_step(ranks, run):
    epochs = list(zip(*(rank["runs"][run] for rank in ranks)))
    assert len(epochs) == 3
    for first, second in epochs:
        rows = list(itertools.chain(*first, *second))
        assert len(first) == len(second)
        assert len(set(rows)) == len(rows)
        assert set(rows) <= set(range(101))
        # 26 batches divide evenly. Of an unknown number, one for each worker may be left over.
        assert len(rows) >= (101 - 2 * 4 if run in ("unknown", "persistent") else 101)


def test_the_gradients_were_reduced(ranks):
    assert ranks[0]["gradient"] == ranks[1]["gradient"] > 0


def test_dds_ranks_read_one_job(ranks):
    first, second = (rank["dds"] for rank in ranks)
    assert first["names"] == second["names"]
    for name, rows in ("registered", range(30)), ("distributed", range(100, 140)):
        assert sorted(first[name] + second[name]) == sorted([*rows] * 2)  # Once for each worker.


@pytest.mark.slow
def test_the_examples_loss_falls(service, tmp_path):
    example = [ROOT / "examples/train_torch.py", "--init-method", (tmp_path / "group").as_uri()]
    output = torchrun(service, tmp_path, *example)
    losses = [float(loss) for loss in re.findall(r"epoch \d: loss (\S+) on 500 photos", output)]
    assert len(losses) == 3, output
    assert losses[-1] < 0.8 * losses[0]


def test_processes_that_give_the_same_rank_get_the_same_elements_or_an_error(ranks):
    first, second = (rank["partners"] for rank in ranks)
    assert first["default"] == second["default"]
    assert first["default"][0] != first["default"][1]
    assert sorted(row for rows, _ in first["default"][0] for row in rows) == list(range(101))
    assert "give the same rank" in f"{first['unordered']}{second['unordered']}"
