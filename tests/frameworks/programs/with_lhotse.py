"""Its sampler gives sets of cuts, whose audio the dataset reads and turns into features."""

import common
import lhotse
import numpy as np
import soundfile
import torch
from lhotse.dataset import OnTheFlyFeatures, SimpleCutSampler


class Features(torch.utils.data.Dataset):
    def __init__(self):
        self.extract = OnTheFlyFeatures(lhotse.Fbank())

    def __getitem__(self, cuts):
        features, _ = self.extract(cuts)
        names = [common.slowly(cut.id) for cut in cuts]
        return names, common.digest(features), lhotse.audio.get_audio_duration_mismatch_tolerance()


soundfile.write(common.FOLDER / "a.wav", np.sin(np.arange(4000) / 9), 16_000)
whole = lhotse.Recording.from_file(common.FOLDER / "a.wav").to_cut()
cuts = [
    whole.truncate(offset=n % 9 / 100, duration=0.1).with_id(str(n)) for n in range(common.SAMPLES)
]
lhotse.set_audio_duration_mismatch_tolerance(0.125)
sampler, results = SimpleCutSampler(lhotse.CutSet.from_cuts(cuts), max_cuts=8, shuffle=True), []
loader = torch.utils.data.DataLoader(Features(), None, sampler=sampler, num_workers=2)
for epoch in range(2):
    sampler.set_epoch(epoch)
    results += list(loader)
common.report(results)
