"""What the launcher runs on each host."""
