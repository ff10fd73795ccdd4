"""What runs in the user's training process: offloading, dsrun's DataLoader, and ServiceDataset."""
