"""dsrun.DataLoader: NumPy batches, with no framework in the `trainer` or in a `runner`."""
