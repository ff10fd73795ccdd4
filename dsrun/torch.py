"""Feed PyTorch trainers from the service. Import this module before TensorFlow.

Importing it hides the GPUs from TensorFlow, which would take their memory. torch still sees them.
"""

from __future__ import annotations

from dsrun.client.torch_dataset import ServiceDataset
from dsrun.client.torch_imports import guard_tensorflow
from dsrun.loaders.data_loader import DataLoader

__all__ = ["DataLoader", "ServiceDataset"]

guard_tensorflow()
