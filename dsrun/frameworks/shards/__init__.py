"""from_shards, for plain iterables and for tf.data."""
