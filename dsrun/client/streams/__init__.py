"""Reads streams whose splits the coordinator hands out."""
