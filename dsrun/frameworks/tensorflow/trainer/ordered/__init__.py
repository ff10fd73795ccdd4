"""Ordered streams in the trainer: the skeleton runs here, and reads its segments from workers."""
