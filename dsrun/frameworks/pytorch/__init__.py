"""DataLoader and ServiceDataset."""
