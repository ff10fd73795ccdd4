"""The exact stream, and the two loaders on it: `dsrun.torch.DataLoader` and `dsrun.from_shards`."""
