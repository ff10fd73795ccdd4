"""Training with accumulation and a schedule, skip_first_batches, and gather_for_metrics."""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from recording import Rows, note
from torch.utils.data import DataLoader

set_seed(3)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
rank, model = accelerator.process_index, torch.nn.Linear(1, 1)
training = DataLoader(Rows("training", 77), 4, shuffle=True, num_workers=1)
validation = DataLoader(Rows("validation", 101), 8, num_workers=2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(training))
model, optimizer, schedule, training, validation = accelerator.prepare(
    model, optimizer, schedule, training, validation
)

for phase in "whole", "skipped", "whole":
    for batch in accelerator.skip_first_batches(training, 3) if phase == "skipped" else training:
        with accelerator.accumulate(model):
            accelerator.backward((model(batch["x"]) - batch["labels"]).square().mean())
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        seen = {"ids": batch["ids"], "draws": batch["draws"], "rate": schedule.get_last_lr()}
        note(rank, phase, syncs=accelerator.sync_gradients, **seen)

gathered = torch.cat([accelerator.gather_for_metrics(batch["ids"]) for batch in validation])
note(rank, "gathered", ids=gathered, weight=model.module.weight)
accelerator.end_training()
