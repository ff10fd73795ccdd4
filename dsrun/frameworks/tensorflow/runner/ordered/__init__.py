"""Runs the segments of an ordered stream. This code runs in a runner."""
