"""Its samples resolve interpolations of hydra's and of its own, and build objects by name."""

import sys

import common
import hydra
import torch
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf


class Crops(torch.utils.data.Dataset):
    def __init__(self, config):
        self.config = config

    def __len__(self):
        return common.SAMPLES

    def __getitem__(self, index):
        ratio = hydra.utils.instantiate(self.config.ratio)
        return common.slowly([index, self.config.crop, self.config.job, str(ratio)])


@hydra.main(version_base=None, config_name="config")
def main(config):
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(Crops(config), 8, True, num_workers=2, collate_fn=list)
    common.report([batch for _ in range(2) for batch in loader])


OmegaConf.register_new_resolver("twice", lambda number: 2 * number)
settings = {"base": 1, "crop": "${twice:${base}}", "job": "${hydra:job.name}"}
settings["ratio"] = {"_target_": "fractions.Fraction", "numerator": "${crop}", "denominator": 3}
ConfigStore.instance().store("config", settings)
sys.argv[1:] = ["base=16"]
main()
