"""Saving a stream's place, and going on from there."""
