"""transformers' Trainer: train, resume in mid-epoch, and predict on a prime number of rows."""

import torch
from recording import FOLDER, Rows, note
from transformers import Trainer, TrainingArguments, set_seed


class Model(torch.nn.Module):
    def __init__(self, phase):
        super().__init__()
        self.phase, self.layer = phase, torch.nn.Linear(1, 1)

    def forward(self, ids, x, draws, labels):
        note(torch.distributed.get_rank(), self.phase, ids=ids, draws=draws)
        return {"loss": (self.layer(x) - labels).square().mean(), "logits": ids}


def trainer_for(phase):
    set_seed(3)
    arguments = TrainingArguments(
        FOLDER / phase,
        use_cpu=True,
        ddp_backend="gloo",
        num_train_epochs=2,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=8,
        dataloader_num_workers=1,
        save_steps=14,
        report_to=[],
        disable_tqdm=True,
    )
    return Trainer(Model(phase), arguments, train_dataset=Rows("training", 77))


trainer_for("whole").train()
trainer = trainer_for("resumed")
trainer.train(resume_from_checkpoint=str(FOLDER / "whole/checkpoint-14"))
predicted = trainer.predict(Rows("validation", 101)).predictions
note(torch.distributed.get_rank(), "gathered", ids=predicted, weight=trainer.model.layer.weight)
trainer.accelerator.end_training()
