"""Turns a pipeline into one that several workers can share without changing its data."""
