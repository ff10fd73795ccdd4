"""On two ranks, what accelerate and Trainer would get wrong about dsrun's own classes raises."""

import sys

import accelerate
import pytest
import tensorflow as tf
import torch
import transformers

import dsrun.torch

accelerator = accelerate.Accelerator(cpu=True)
rows = [{"labels": torch.ones(1)}] * 9
loader = dsrun.torch.DataLoader(rows, 2)
with pytest.raises(dsrun.ConfigError, match=r"gather its rows.*offload"):
    accelerator.prepare(torch.nn.Linear(1, 1), loader)

pipeline = tf.data.Dataset.range(8).batch(2)
shared = torch.utils.data.DataLoader(dsrun.torch.ServiceDataset(pipeline), None)
with pytest.raises(dsrun.ConfigError, match=r"rank 0 alone.*offload"):
    accelerator.prepare(shared)
whole = torch.utils.data.DataLoader(
    dsrun.torch.ServiceDataset(pipeline.unbatch(), rank=0, size=1), 2
)
gathered = torch.cat([accelerator.gather(batch) for batch in accelerator.prepare(whole)])
assert sorted(gathered.tolist()) == list(range(8))


class Trainer(transformers.Trainer):
    def get_test_dataloader(self, _):
        return loader


arguments = transformers.TrainingArguments(sys.argv[1], use_cpu=True, ddp_backend="gloo")
with pytest.raises(dsrun.ConfigError, match=r"wrong order.*offload"):
    Trainer(torch.nn.Linear(1, 1), arguments).predict(rows)
accelerator.end_training()
