"""The TensorFlow plug-in: tf.data pipelines, from_shards, and TensorFlow's own servers.

`trainer` and `plan` run in the training process. `runner` and `shard_runner` run in runners, the
processes that do the work on CPU hosts. `stock_servers` runs in TensorFlow's own dispatcher and
worker. `graph` and `private` serve all of them.

A *stream* is one pipeline as the service delivers it. An *ordered* stream has the local order, and
an *unordered* one has the same examples in the order in which the workers finish them.
"""
