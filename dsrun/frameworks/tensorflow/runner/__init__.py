"""Runs planned graphs in a runner."""
