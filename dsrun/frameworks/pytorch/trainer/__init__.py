"""What runs in the user's training process: dsrun's DataLoader, and ServiceDataset."""
