"""The trainer's side of unordered tf.data streams, whose work the coordinator divides."""
