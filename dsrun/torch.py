"""Feed PyTorch trainers from the service. Import this module before TensorFlow.

Importing it hides the GPUs from TensorFlow, which would take their memory. torch still sees them.
"""

from __future__ import annotations

from dsrun.frameworks.pytorch.trainer.data_loader import DataLoader
from dsrun.frameworks.pytorch.trainer.offload.switch import offload
from dsrun.frameworks.pytorch.trainer.service_dataset import ServiceDataset, guard_tensorflow

__all__ = ["DataLoader", "ServiceDataset", "offload"]

guard_tensorflow()
