"""Runs, epochs and splits of tf.data streams."""
