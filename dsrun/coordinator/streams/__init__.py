"""The coordinator's side of tf.data streams: which ranks read one, and which workers make it."""
