"""On two ranks, dsrun's own classes are right under a mesh, accelerate and Trainer, or raise."""

import sys

import accelerate
import pytest
import quiet_gloo  # noqa: F401
import tensorflow as tf
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh

import dsrun.torch

accelerator = accelerate.Accelerator(cpu=True)
rows = [{"labels": torch.ones(1)}] * 9
loader = dsrun.torch.DataLoader(rows, 2)
with pytest.raises(dsrun.ConfigError, match=r"gather its rows.*offload"):
    accelerator.prepare(torch.nn.Linear(1, 1), loader)

for groups in 1, 2:
    mesh = init_device_mesh("cpu", (groups, 2 // groups), mesh_dim_names=("dp", "tp"))
    place = {"rank": mesh["dp"].get_local_rank(), "size": mesh["dp"].size()}
    own = torch.cat(list(dsrun.torch.DataLoader(range(16), 4, shuffle=True, **place)))
    first, second = accelerator.gather(own[None]).tolist()
    assert sorted(first + second) == sorted([*range(16)] * (2 // groups))
    assert (first == second) == (groups == 1)

pipeline = tf.data.Dataset.range(8).batch(2)
shared = torch.utils.data.DataLoader(dsrun.torch.ServiceDataset(pipeline), None)
with pytest.raises(dsrun.ConfigError, match=r"rank 0 alone.*offload"):
    accelerator.prepare(shared)
whole = torch.utils.data.DataLoader(
    dsrun.torch.ServiceDataset(pipeline.unbatch(), rank=0, size=1), 2
)
gathered = torch.cat([accelerator.gather(batch) for batch in accelerator.prepare(whole)])
assert sorted(gathered.tolist()) == list(range(8))


class Model(torch.nn.Linear):
    def forward(self, labels):
        return {"loss": super().forward(labels).mean()}


class Trainer(transformers.Trainer):
    def get_train_dataloader(self):
        return loader

    def get_test_dataloader(self, _):
        return loader


arguments = transformers.TrainingArguments(
    sys.argv[1], use_cpu=True, ddp_backend="gloo", num_train_epochs=1, save_steps=1
)
trainer = Trainer(Model(1, 1), arguments)
assert trainer.train().global_step == len(loader)
with pytest.raises(dsrun.ConfigError, match=r"skip_first_batches.*offload"):
    Trainer(Model(1, 1), arguments).train(f"{sys.argv[1]}/checkpoint-1")
with pytest.raises(dsrun.ConfigError, match=r"wrong order.*offload"):
    trainer.predict(rows)
accelerator.end_training()
