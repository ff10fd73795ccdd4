"""Under the frameworks, dsrun.torch.DataLoader and ServiceDataset are right, or else they raise."""

import sys
from pathlib import Path

import pytest
import torch

import dsrun.torch
from tests.support import running_service, slow
from tests.support.jobs import succeeded

pytestmark = [pytest.mark.frameworks, pytest.mark.ecosystem]


def fitted(make_loader, folder, checkpoint=None, every=None, **options):
    """Each step's epoch and samples."""
    import lightning

    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch, _):
            seen.append((self.current_epoch, batch.tolist()))
            return self.layer(batch[:, None].float()).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

        def train_dataloader(self):
            return make_loader()

    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, every_n_train_steps=every, enable_version_counter=False
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=4, callbacks=saving, **quiet, **options
    )
    trainer.fit(Model(), ckpt_path=checkpoint and folder / f"step={checkpoint}.ckpt")
    return seen


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(12))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["sampler", *slow("shuffle", "stream")])
def test_lightnings_epochs_hold_through_resumes_and_reloads(service, tmp_path, caplog, kind):
    def make():
        options = {
            "shuffle": {"shuffle": True},
            "sampler": {"sampler": torch.utils.data.DistributedSampler(range(12), 1, 0)},
            "stream": {"dataset": Stream(), "num_workers": 2, "batch_size": 12},
        }
        common = {"dataset": range(12), "batch_size": 4, "compute_config": service.config}
        return dsrun.torch.DataLoader(**common | options[kind], name=kind)

    plain = make()
    whole = [(epoch, batch.tolist()) for epoch in range(4) for batch in plain]
    assert fitted(make, tmp_path) == whole
    assert fitted(make, tmp_path, 6) == whole[6:]
    assert fitted(make, tmp_path, every=1, reload_dataloaders_every_n_epochs=1) == whole
    for step in 6, 5, 4:  # Each run writes the later checkpoints anew.
        assert fitted(make, tmp_path, step, every=1) == whole[step:]
    assert [record for record in caplog.records if record.name == "dsrun"] == []


def test_accelerate_on_one_rank(service, monkeypatch):
    import accelerate

    loader = dsrun.torch.DataLoader(range(4), 2, compute_config=service.config)
    assert [b.tolist() for b in accelerate.Accelerator().prepare(loader)] == [[0, 1], [2, 3]]
    with pytest.raises(dsrun.ConfigError, match=r"skip_first_batches.*offload"):
        accelerate.skip_first_batches(loader, 1)
    with pytest.raises(dsrun.ConfigError, match=r"apply the gradients.*offload"):
        accelerate.Accelerator(gradient_accumulation_steps=2).prepare(loader)
    accelerate.state.AcceleratorState._reset_state(True)
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "meta")
    with pytest.raises(dsrun.ConfigError, match=r"move its batches.*offload"):
        accelerate.Accelerator().prepare_data_loader(loader)
    accelerate.state.AcceleratorState._reset_state(True)


@pytest.mark.slow
def test_accelerate_and_trainer_on_two_ranks(tmp_path, monkeypatch):
    with running_service(tmp_path, 1) as service:
        monkeypatch.setenv("DSRUN_CONFIG", str(service.path))
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        launch = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--nproc-per-node=2",
        ]
        succeeded([*launch, Path(__file__).with_name("with_dsruns_loader.py"), tmp_path])
