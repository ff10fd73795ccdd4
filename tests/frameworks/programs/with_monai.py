"""Two epochs without metadata, and then one pass whose transforms are inverted."""

import common
import numpy as np
import torch
from monai import transforms
from monai.data import DataLoader, Dataset, decollate_batch, set_track_meta

rows = [{"image": np.arange(64.0).reshape(1, 8, 8) + n, "id": n} for n in range(common.SAMPLES)]
results = []

set_track_meta(False)
steps = [
    transforms.Lambdad("image", common.slowly),
    transforms.RandFlipd("image", 0.5),
    transforms.ScaleIntensityRanged("image", 0, 2, 0, 1),
]
torch.manual_seed(0)
loader = DataLoader(Dataset(rows, transforms.Compose(steps)), 2, batch_size=8, shuffle=True)
for _ in range(2):
    for batch in loader:
        sums = batch["image"].sum((1, 2, 3)).tolist()
        results.append([type(batch["image"]).__name__, batch["id"].tolist(), sums])

set_track_meta(True)
steps = [transforms.Flipd("image"), transforms.SpatialPadd("image", (12, 12))]
forward = transforms.Compose(steps)
back = transforms.Invertd("image", forward, "image")
for batch in DataLoader(Dataset(rows[:16], forward), 2, batch_size=2):
    for row in map(back, decollate_batch(batch)):
        assert np.array_equal(row["image"], rows[row["id"]]["image"])
        results.append(row["id"])
common.report(results)
