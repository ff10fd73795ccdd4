"""One rank under torchrun. It writes what it saw to FOLDER/RANK.json."""

import itertools
import json
import os
import sys
from pathlib import Path

import tensorflow as tf
import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it keeps gloo's threads, which can abort the exit.
from torch.utils.data import DataLoader

import dsrun.torch
from dsrun import TfDataServiceConfig, dds

Dataset = tf.data.Dataset
ROWS = 101


def train(batches, model, stop=None):
    seen = []
    for batch in itertools.islice(batches, stop):
        model(batch.float()[:, None]).sum().backward()  # DDP all-reduces the gradients.
        seen.append(batch.tolist())
    return seen


def three_epochs(pipeline, model, **loader_options):
    batches = dsrun.torch.ServiceDataset(pipeline.shuffle(ROWS).batch(4))
    if loader_options:
        batches = DataLoader(batches, batch_size=None, **loader_options)
    train(batches, model, stop=2)
    return [train(batches, model) for _ in range(3)]


def through_dds():
    address = TfDataServiceConfig.read().dispatcher_addresses[0]
    dataset_id, job_name = dds.register_dataset(Dataset.range(30), address)
    registered = dds.distribute_from_dataset_id(address, dataset_id, job_name)
    return {
        "names": [repr(dataset_id), job_name],
        "registered": [int(x) for x in registered],
        "distributed": [int(x) for x in dds.maybe_distribute_dataset(Dataset.range(100, 140))],
    }


def as_partners():
    """Both processes give one rank, as those of a tensor-parallel group do."""

    def read(**options):
        noisy = Dataset.range(ROWS).shuffle(ROWS).map(lambda x: (x, tf.random.uniform([])))
        batches = dsrun.torch.ServiceDataset(noisy.batch(4), rank=0, size=1, **options)
        try:
            return [[[part.tolist() for part in batch] for batch in batches] for _ in range(2)]
        except dsrun.ConfigError as error:
            return str(error)
        finally:
            dist.barrier()

    return {"default": read(), "unordered": read(ordered=False)}


def main(folder):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", (folder / "group").as_uri(), rank=rank, world_size=size)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    known, unknown = Dataset.range(ROWS), Dataset.range(ROWS).filter(lambda x: x >= 0)
    runs = {
        "known": three_epochs(known, model),
        "unknown": three_epochs(unknown, model),
        "workers": three_epochs(known, model, num_workers=2),
        "persistent": three_epochs(unknown, model, num_workers=2, persistent_workers=True),
    }
    results = {"runs": runs, "gradient": model.module.weight.grad.item(), "dds": through_dds()}
    results["partners"] = as_partners()
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    del model  # It holds the group.
    dist.destroy_process_group()
    # Programs end in the middle of an epoch too.
    endless = dsrun.torch.ServiceDataset(Dataset.range(9).repeat(), reuse_dataset=False)
    unfinished = iter(DataLoader(endless, num_workers=1))
    next(unfinished)
    return unfinished


if __name__ == "__main__":
    held = main(Path(sys.argv[1]))
