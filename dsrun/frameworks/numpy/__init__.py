"""dsrun.DataLoader: NumPy batches, with no framework on either side.

`array_loader` and `permutation` run in the trainer, and `stacking` in the runners.
"""
