"""Gives a runner what a forked worker would have inherited from the trainer.

The trainer is the user's training process, and a runner is a process of the service that runs the
user's dataset, usually on another host. A fork inherits code, open files and settings, which an
ordinary pickle leaves out. These modules put them into the pickle.

Each module has a pickling side and a loading side. The first runs in the trainer or in a fork of
it, and in a runner only to take a snapshot of a dataset. The second is the functions that the
pickle names, which run in a runner or in the process that it is forked from.
"""
