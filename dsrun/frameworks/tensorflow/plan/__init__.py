"""Turns a pipeline into one that several workers can share without changing its data.

All of it runs in the trainer, though shard_runner borrows from `common`. `planner` chooses between
two planners, `ordered` and `unordered`, which don't import each other.
"""
