"""Reads loaders, whose splits the trainer itself schedules."""
