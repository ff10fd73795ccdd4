"""What trainers call: streams, ranks and epochs."""
