"""dsrun.DataLoader: NumPy batches, with no framework on either side."""
