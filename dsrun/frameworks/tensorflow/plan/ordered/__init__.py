"""Plans streams that keep the local order. This code runs in the trainer.

The pipeline is cut into *segments*, which workers run, and a *skeleton*, which the trainer runs.
"""
