"""Its samples read the default scope, the message hub and a registry."""

import common
from mmengine import TRANSFORMS, DefaultScope, MessageHub
from mmengine.dataset import BaseDataset
from mmengine.runner import Runner


@TRANSFORMS.register_module()
class Describe:
    def __call__(self, row):
        scope = DefaultScope.get_current_instance().scope_name
        epoch = MessageHub.get_current_instance().get_info("epoch")
        return common.slowly(f"{row['id']} {scope} {epoch} {TRANSFORMS.get('Describe').__name__}")


class Rows(BaseDataset):
    def load_data_list(self):
        return [{"id": number} for number in range(common.SAMPLES)]


DefaultScope.get_instance("run", scope_name="mmengine")
hub, results = MessageHub.get_instance("run"), []
settings = {"dataset": Rows(pipeline=[{"type": "Describe"}]), "batch_size": 8, "num_workers": 2}
loader = Runner.build_dataloader(settings | {"sampler": {"type": "DefaultSampler"}}, seed=3)
for epoch in range(2):
    hub.update_info("epoch", epoch)
    loader.sampler.set_epoch(epoch)
    results += list(loader)
common.report(results)
