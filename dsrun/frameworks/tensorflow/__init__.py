"""tf.data pipelines, from_shards, and TensorFlow's own servers."""
