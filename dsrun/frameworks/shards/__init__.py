"""dsrun.from_shards, for plain iterables and for tf.data.

`trainer` and `progress` run in the user's training process, and `runner` in the processes that read
the shards.
"""
