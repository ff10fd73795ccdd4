"""Runs planned graphs in a runner, the process that does a pipeline's work on a CPU host.

The planner imports the names of callbacks from here, since it writes them into graphs.
"""
