"""Sides that need Grain or transformers: `photos FOLDER`, `collator dsrun`, `collator torch`."""

from __future__ import annotations

import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.python_workloads import BATCH, Photos, samples_per_s


def _grain(folder: str) -> Callable[[], float]:
    """Two processes, without threads."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    photos = Photos(Path(folder))
    batches = grain.MapDataset.source(photos).batch(BATCH).to_iter_dataset(grain.ReadOptions(0, 0))
    batches = batches.mp_prefetch(grain.MultiprocessingOptions(2, per_worker_buffer_size=2))
    return functools.partial(samples_per_s, batches, photos)


def _collator(side: str) -> Callable[[], float]:
    import transformers

    import dsrun
    from benchmarks.datasets import first_batch_s

    with tempfile.TemporaryDirectory() as folder:
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(1000))]
        Path(folder, "vocab.txt").write_text("\n".join(words))
        collate = transformers.DataCollatorWithPadding(
            transformers.BertTokenizer.from_pretrained(folder)
        )
    rows = [{"input_ids": [n, *range(n % 50)]} for n in range(1000)]
    config = dsrun.start(2) if side == "dsrun" else None
    return lambda: first_batch_s(rows, config, lambda batch: batch["input_ids"], collate_fn=collate)


if __name__ == "__main__":
    figure = {"photos": _grain, "collator": _collator}[sys.argv[1]](sys.argv[2])
    while sys.stdin.readline() == "\n":
        print(figure(), flush=True)
