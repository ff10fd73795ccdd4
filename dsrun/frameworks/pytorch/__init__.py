"""The plug-in for PyTorch.

- `trainer` runs in the trainer, which is the user's training process. It has dsrun's own DataLoader
  and ServiceDataset. `sampling`, `pinning` and `watch` run there too.
- `offload` also runs in the trainer. It makes torch's own DataLoader load on the service.
- `runner` runs in the runners, which are the processes that make the batches: on the service's
  workers, or forked from the trainer.
- `requests`, `tensor_codec` and `private` serve both sides.
"""
