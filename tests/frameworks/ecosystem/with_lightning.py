"""fit with validation, and again from a checkpoint in mid-epoch and one at an epoch's end."""

import lightning
import torch
from recording import FOLDER, Rows, note
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self, phase):
        super().__init__()
        self.phase, self.layer = phase, torch.nn.Linear(1, 1)

    def training_step(self, batch, number):
        seen = {"ids": batch["ids"], "draws": batch["draws"], "own": torch.rand(())}
        note(self.global_rank, self.phase, epoch=self.current_epoch, step=number, **seen)
        return (self.layer(batch["x"]) - batch["labels"]).square().mean()

    def validation_step(self, batch, _):
        note(self.global_rank, "validation", ids=batch["ids"], weight=self.layer.weight)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(phase, checkpoint=None):
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        FOLDER / phase, "{step}", save_top_k=-1, every_n_train_steps=5
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=3,
        logger=False,
        enable_progress_bar=False,
        callbacks=[saving],
    )
    training = DataLoader(Rows("training", 77), 4, shuffle=True, num_workers=1)
    validation = DataLoader(Rows("validation", 21), 4, num_workers=2, persistent_workers=True)
    trainer.fit(Model(phase), training, validation, ckpt_path=checkpoint)


lightning.seed_everything(3, workers=True)
fit("whole")
fit("mid-epoch", FOLDER / "whole/step=15.ckpt")
fit("epoch's end", FOLDER / "whole/step=20.ckpt")
