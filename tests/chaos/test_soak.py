"""Two trainer ranks read four streams through random faults: `make chaos`."""

import collections
import contextlib
import gc
import json
import os
import random
import sys
import time
from pathlib import Path

import pytest

from tests.chaos.faults import WEIGHTS, Faults
from tests.chaos.rank import LOADER_EPOCHS, RECORDS, ROWS, SHARDS, stream_epoch, stream_loader
from tests.support import is_running, started, wait_until

pytestmark = pytest.mark.chaos

FAULTS = int(os.environ.get("DSRUN_TEST_FAULTS", "10"))
SEED = int(os.environ.get("DSRUN_TEST_SEED", "0"))
STREAMS = "pipeline", "batches", "records", "offloaded"
HANG_S = 90


class Ranks:
    def __init__(self, folder, stack):
        argv = sys.executable, Path(__file__).with_name("rank.py"), folder
        self.programs = [stack.enter_context(started([*argv, rank], "")) for rank in range(2)]
        self._folder = folder

    def logs(self):
        return "\n".join(program.log()[-4000:] for program in self.programs)

    def _texts(self, name):
        assert [program.process.poll() or 0 for program in self.programs] == [0, 0], self.logs()
        paths = [self._folder / name.format(rank) for rank in range(2)]
        return [path.read_text() if path.exists() else "" for path in paths]

    def epochs(self, stream):
        """For each rank, what its finished epochs gave."""
        texts = self._texts(stream + "-{}")
        return [list(map(json.loads, text.split("\n")[:-1])) for text in texts]

    def _steps(self):
        return [int(text or 0) for s in STREAMS for text in self._texts(s + "-{}.steps")]

    def await_progress(self, steps):
        goals = [count + steps for count in self._steps()]
        wait_until(lambda: all(map(int.__ge__, self._steps(), goals)), HANG_S, self.logs)

    def finish(self):
        for stream in STREAMS:
            draft = self._folder / "draft"
            draft.write_text(str(max(map(len, self.epochs(stream))) + 2))
            draft.rename(self._folder / f"{stream}.stop")
        for program in self.programs:
            wait_until(lambda p=program: p.process.poll() is not None, 3 * HANG_S, self.logs)


@pytest.mark.timeout(300 + 60 * FAULTS)
def test_no_hang_no_duplicate_no_loss_and_no_process_left(tmp_path):
    dice, drawn, slowest = random.Random(SEED), collections.Counter(), (0.0, "")
    schedule = dice.choices(list(WEIGHTS), list(WEIGHTS.values()), k=FAULTS)
    with contextlib.ExitStack() as stack:
        faults, ranks = Faults(tmp_path, dice, stack), Ranks(tmp_path, stack)
        faults.trainers = ranks.programs
        wait_until(lambda: min(map(len, ranks.epochs("batches"))) >= LOADER_EPOCHS, 180, ranks.logs)
        for number, name in enumerate(schedule, 1):
            start = time.monotonic()
            getattr(faults, name)()
            wait_until(faults.is_healed, HANG_S, faults.service.log)
            ranks.await_progress(dice.randint(10, 60))
            drawn[name] += 1
            slowest = max(slowest, (took_s := time.monotonic() - start, name))
            print(f"{number:4} {name}: {took_s:.1f} s", flush=True)
        ranks.finish()

        gc.collect()
        wait_until(lambda: faults.service.status()["epochs"] == 0, what="an epoch was not freed")
        assert faults.is_healed()
        faults.service.config.compute_client().shutdown()
        assert faults.service.process.wait(30) == 0, faults.service.log()
        wait_until(lambda: not any(map(is_running, faults.processes)), 15)

        pipeline, batches, records, offloaded = map(ranks.epochs, STREAMS)
    for number, (a, b) in enumerate(zip(*pipeline)):
        assert (len(a), sorted(a + b)) == (ROWS // 2, list(range(ROWS))), f"Epoch {number}"
    for own in batches:
        assert own[0] != own[1]
        assert own == [own[number % LOADER_EPOCHS] for number in range(len(own))]
    for a, b in zip(*records):
        assert sorted(a + b) == list(range(SHARDS * RECORDS))
    local = [stream_epoch(stream_loader(), epoch) for epoch in range(LOADER_EPOCHS)]
    for own in offloaded:
        assert own == [local[number % LOADER_EPOCHS] for number in range(len(own))]
    print(f"seed {SEED}: {dict(drawn)}; the slowest took {slowest[0]:.0f} s ({slowest[1]})")
    print(f"pipeline: {len(pipeline[0])} epochs, all exact")
    print(f"DataLoader: {len(batches[0])} epochs; from_shards: {len(records[0])} epochs; all exact")
    print(f"an offloaded IterableDataset: {len(offloaded[0])} epochs, all as with torch's workers")
