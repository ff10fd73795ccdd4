"""Gives a runner what a forked worker would have inherited from the trainer."""
