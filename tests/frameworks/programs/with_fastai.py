"""It makes torch's iterator itself, and its workers divide a shuffled order that it has drawn."""

import common
import numpy as np
from fastai.vision.all import (
    CategoryBlock,
    DataBlock,
    ImageBlock,
    RandomResizedCrop,
    RandomSplitter,
    set_seed,
)

set_seed(0)
PHOTOS = np.random.default_rng(0).integers(0, 256, (common.SAMPLES, 24, 24, 3), np.uint8)
block = DataBlock(
    (ImageBlock, CategoryBlock),
    get_x=lambda index: common.slowly(PHOTOS[index]),
    get_y=lambda index: "abc"[index % 3],
    splitter=RandomSplitter(seed=0),
    item_tfms=RandomResizedCrop(16),
)
loaders = block.dataloaders(range(common.SAMPLES), bs=4, num_workers=2)
common.report(
    [
        [common.digest(images), labels.tolist(), type(images).__name__, type(labels).__name__]
        for loader in [*loaders.loaders] * 2
        for images, labels in loader
    ]
)
