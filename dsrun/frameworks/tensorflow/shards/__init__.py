"""from_shards, in the trainer and in its runners."""
