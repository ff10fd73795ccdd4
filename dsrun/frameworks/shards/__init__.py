"""from_shards, for plain iterables and for tf.data. `loader` is the trainer's side of `runner`."""
