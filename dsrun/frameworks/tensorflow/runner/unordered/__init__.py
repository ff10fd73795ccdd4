"""Runs one worker's share of an unordered stream. This code runs in a runner."""
