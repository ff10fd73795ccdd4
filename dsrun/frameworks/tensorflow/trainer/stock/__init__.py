"""Reads from TensorFlow's own servers, for dsrun.dds and parameter servers.

This code runs in the trainer.
"""
