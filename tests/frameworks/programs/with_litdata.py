"""It subclasses torch's iterator, passes large batches in shared memory, and resumes."""

import itertools

import common
import litdata
import numpy as np
import torch
from litdata.streaming.cache import Cache


class Noisy(litdata.StreamingDataset):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return common.slowly({"row": sample["row"], "image": sample["row"] + torch.rand(3, 99, 99)})


def loader():
    dataset = Noisy(str(common.FOLDER / "data"), shuffle=True, seed=1)
    return litdata.StreamingDataLoader(dataset, batch_size=4, num_workers=2)


def described(batches):
    return [[batch["row"].tolist(), common.digest(np.asarray(batch["image"]))] for batch in batches]


(common.FOLDER / "data").mkdir()
cache = Cache(str(common.FOLDER / "data"), chunk_size=8)
for row in range(common.SAMPLES):
    cache[row] = {"row": row}
cache.done()
cache.merge()

torch.manual_seed(0)
first, resumed = loader(), loader()
epochs = [described(first), described(first), described(itertools.islice(first, 5))]
resumed.load_state_dict(first.state_dict())
common.report([*epochs, described(resumed), described(resumed)])
