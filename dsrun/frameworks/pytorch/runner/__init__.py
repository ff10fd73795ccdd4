"""What runs in a runner, a process that makes batches in place of one of torch's workers.

The trainer only builds the tasks that are defined here, and pickles them.
"""
