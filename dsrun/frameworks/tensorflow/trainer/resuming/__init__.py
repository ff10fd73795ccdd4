"""Saves a stream's place, and goes on from there. This code runs in the trainer."""
