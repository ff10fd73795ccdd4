"""from_shards, for plain iterables and for tf.data. `progress` runs in the `trainer` too."""
