"""timm's own loader, with its augmentations, its prefetcher and mixup in the collation."""

import common
import torch
from PIL import Image
from timm.data import FastCollateMixup, create_loader


class Shades(torch.utils.data.Dataset):
    transform = None

    def __len__(self):
        return common.SAMPLES

    def __getitem__(self, index):
        return self.transform(common.slowly(Image.new("RGB", (48, 48), index % 256))), index


torch.manual_seed(0)
mixup = FastCollateMixup(0.8, 1.0, label_smoothing=0, num_classes=common.SAMPLES)
options = {"use_prefetcher": True, "num_workers": 2, "device": torch.device("cpu")}
loader = create_loader(Shades(), (3, 32, 32), 8, is_training=True, collate_fn=mixup, **options)
results, mixed = [], 0
for _ in range(2):
    for images, targets in loader:
        results.append([list(images.shape), targets.sum(0).round().nonzero().flatten().tolist()])
        mixed += bool(targets.max() < 1)
assert mixed > len(results) / 2
common.report(results)
