"""WebDataset and streaming Parquet, each divided by rank and worker in its own way."""

import random

import datasets
import datasets.distributed
import torch
import torch.distributed as dist
import webdataset
from recording import FOLDER, loading, note
from torch.utils.data import DataLoader


def from_tar(sample):
    loading("tar", sample["cls"])
    return {"ids": sample["cls"], "noise": random.random()}


def from_parquet(row):
    loading("parquet", row["ids"])
    return {"noise": torch.rand(()).item()}


dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(3)

tars = sorted(map(str, FOLDER.parent.glob("*.tar")))
archive = webdataset.WebDataset(
    tars, shardshuffle=8, detshuffle=True, seed=3, nodesplitter=webdataset.split_by_node
)
archive = archive.compose(webdataset.detshuffle(10, 10, seed=3)).decode().map(from_tar).batched(4)
loader = webdataset.WebLoader(archive, batch_size=None, num_workers=2, persistent_workers=True)
for epoch in range(2):
    for batch in loader:
        note(rank, "tar", epoch=epoch, **batch)

files = sorted(map(str, FOLDER.parent.glob("*.parquet")))
rows = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)
rows = datasets.distributed.split_dataset_by_node(rows, rank, 2).shuffle(3, buffer_size=10)
rows = rows.map(from_parquet)
for is_persistent in False, True:
    loader = DataLoader(rows, 4, num_workers=2, persistent_workers=is_persistent)
    for epoch in range(2):
        rows.set_epoch(epoch)
        for batch in loader:
            note(rank, f"parquet, persistent={is_persistent}", epoch=epoch, **batch)
dist.destroy_process_group()
