"""Its two augmenters, which use no loader of torch's. One has workers of unequal lengths."""

import common
import numpy as np
import torch
from batchgenerators.dataloading.data_loader import DataLoader
from batchgenerators.dataloading.multi_threaded_augmenter import MultiThreadedAugmenter
from batchgenerators.dataloading.nondet_multi_threaded_augmenter import NonDetMultiThreadedAugmenter
from batchgenerators.transforms.noise_transforms import GaussianNoiseTransform

ROWS = common.SAMPLES - 4


class Patches(DataLoader):
    made = 0

    def __init__(self, **options):
        super().__init__(None, 4, 2, seed_for_shuffle=1, return_incomplete=True, **options)
        self.indices = list(range(ROWS))

    def generate_train_batch(self):
        rows, self.made = common.slowly(self.get_indices()), self.made + 1
        data = np.float32(rows)[:, None, None, None] * np.ones((1, 8, 8), np.float32)
        return {"data": data, "target": torch.rand(2), "maker": (self.thread_id, self.made)}


def described(batch):
    return [batch["maker"], type(batch["maker"]).__name__, *map(common.digest, batch.values())]


torch.manual_seed(0)
in_turn = MultiThreadedAugmenter(Patches(), GaussianNoiseTransform(), 2, seeds=[1, 2])
epochs = [list(map(described, in_turn)) for _ in range(3)]
in_turn.restart()
epochs.append(list(map(described, in_turn)))

first_come = NonDetMultiThreadedAugmenter(Patches(infinite=True), None, 2, seeds=[3, 4])
seen, wanted = {}, [(worker, made) for worker in (0, 1) for made in range(1, ROWS // 8)]
while not seen.keys() >= set(wanted):
    batch = next(first_come)
    seen[batch["maker"]] = described(batch)
first_come._finish()
common.report([epochs, [seen[maker] for maker in wanted], torch.rand(1).item()])
