"""Programs on two ranks: without dsrun, under --offload, and there with workers killed."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.support.jobs import free_port, succeeded

pytestmark = [pytest.mark.frameworks, pytest.mark.ecosystem, pytest.mark.timeout(600)]

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]
MAP_KILLS = "training-40", "validation-17"


def accelerate_launch():
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2]
    return [*launch, "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]


def run(folder, environ, launcher, program, offload, kills=()):
    """Each rank's notes."""
    folder.mkdir()
    for kill in kills:
        (folder / f"kill-{kill}").touch()
    argv = [sys.executable, *launcher(), Path(__file__).with_name(program), folder]
    compute = [sys.executable, "-m", "dsrun", "-np", 2, "compute", folder / "c.json", "--offload"]
    compute += ["--local-workers", 0]
    env = environ | {"HF_HOME": str(folder / "cache")}
    output = succeeded([*compute, "--", *argv] if offload else argv, env=env, cwd=folder)
    shares = set(re.findall(r"[1-9]\d* batches, (\d+)% made by the service", output))
    assert (kills and shares) or shares == ({"100"} if offload else set()), output
    assert not list(folder.glob("kill-*"))
    assert ("Lost the loader" in output) == bool(kills), output
    assert "shared memory" not in output and "This sampler" not in output
    notes = [(folder / f"rank-{rank}.jsonl").read_text().splitlines() for rank in range(2)]
    return [list(map(json.loads, lines)) for lines in notes]


def compared(folder, environ, launcher, program, kills):
    """The notes under --offload, once they are known to be those of the other two runs."""
    local = run(folder / "local", environ, launcher, program, False)
    offloaded = run(folder / "offloaded", environ, launcher, program, True)
    for own, other in zip(offloaded, local):
        assert [note | {"draws": 0} for note in own] == [note | {"draws": 0} for note in other]
    assert run(folder / "killed", environ, launcher, program, True, kills) == offloaded
    return offloaded


def values(ranks, name, **where):
    notes = [note for notes in ranks for note in notes if where.items() <= note.items()]
    return [value for note in notes for value in note[name]]


@pytest.mark.slow
def test_lightning(tmp_path, environ):
    ranks = compared(tmp_path, environ, list, "with_lightning.py", MAP_KILLS)
    assert set(values(ranks, "ids", phase="whole", epoch=2)) == set(range(77))
    assert set(values(ranks, "ids", phase="epoch's end")) == set(range(77))
    assert len(values(ranks, "ids", phase="mid-epoch", epoch=1)) == 2 * 5 * 4
    draws = values(ranks, "draws", phase="whole")
    assert len(set(draws)) == len(draws) == 3 * 78


def test_accelerate(tmp_path, environ):
    ranks = compared(tmp_path, environ, accelerate_launch, "with_accelerate.py", MAP_KILLS)
    assert values(ranks, "ids", phase="gathered") == 2 * list(range(101))
    assert len(values(ranks, "ids", phase="skipped")) == 80 - 3 * 8


@pytest.mark.slow
def test_transformers_trainer(tmp_path, environ):
    ranks = compared(tmp_path, environ, TORCHRUN.copy, "with_trainer.py", MAP_KILLS)
    assert values(ranks, "ids", phase="gathered") == 2 * list(range(101))
    assert values(ranks[:1], "ids", phase="resumed")[:24] == values(ranks[:1], "ids")[56:80]


@pytest.mark.slow
def test_webdataset_and_streaming_parquet(tmp_path, environ):
    import pyarrow.parquet
    import webdataset

    for shard in range(8):
        ids = list(range(50 * shard, 50 * shard + 50))
        table = pyarrow.table({"ids": ids})
        pyarrow.parquet.write_table(table, tmp_path / f"{shard}.parquet", row_group_size=10)
        with webdataset.TarWriter(str(tmp_path / f"{shard}.tar")) as archive:
            for number in ids:
                archive.write({"__key__": str(number), "cls": number})
    kills = "tar-95", "tar-345", "parquet-95", "parquet-345"
    ranks = compared(tmp_path, environ, TORCHRUN.copy, "with_streams.py", kills)
    for phase in "tar", "parquet, persistent=False", "parquet, persistent=True":
        first, second = (values(ranks, "ids", phase=phase, epoch=epoch) for epoch in range(2))
        assert sorted(first) == sorted(second) == list(range(400))
        assert first != second
